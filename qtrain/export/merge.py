"""Merges adapters into a dense copy of the base."""

import copy

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints.load import resolve_dtype
from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.errors import QtrainError
from qtrain.fused.optimize import language_model_of
from qtrain.layers.linear import QuantLinear


@torch.no_grad()
def merge(model: nn.Module, dtype: torch.dtype | str | None = None) -> PreTrainedModel:
    """Return a plain transformers model with the active adapters added to its decoded weights.

    Each weight is summed in float32 and rounded once. `model` stays as it was, so its device must hold both.

    Args:
        model: a PEFT model over a quantized or dense base, or a base alone.
        dtype: bfloat16, float16 or float32; by default the model's.
    """
    if any(isinstance(part, PeftModel) and part.active_peft_config.is_prompt_learning for part in model.modules()):
        raise QtrainError("a learned prompt is not a change of weights, so it cannot be merged; keep the adapter")
    source = language_model_of(model)
    embedding = source.get_input_embeddings().weight
    dtype = resolve_dtype(dtype or source.config.dtype or embedding.dtype, embedding.device)

    config = copy.deepcopy(source.config)
    tied, config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False), False
    dense = build_skeleton(config, dtype)
    for name, target in dense.named_modules():
        if names := [key for key in target.state_dict() if "." not in key]:
            _fill(target, names, _effective(source.get_submodule(name)) if name else source, dtype)

    # Training the head or the embedding parts them; a tie in the saved config would then drop the head.
    if tied and torch.equal(dense.get_output_embeddings().weight, dense.get_input_embeddings().weight):
        config.tie_word_embeddings = True
        dense.all_tied_weights_keys = dense.get_expanded_tied_weights_keys(all_submodels=True)
        dense.tie_weights()
    dense.generation_config = copy.deepcopy(source.generation_config)
    return dense.to(embedding.device).eval()


def _effective(module: nn.Module) -> nn.Module:
    """A plain layer that computes what `module` does. PEFT does its own merging, on a float32 copy."""
    if isinstance(module, QuantLinear):
        return _decoded(module)
    if not isinstance(module, BaseTunerLayer) and not hasattr(module, "original_module"):
        return module

    decoded = {id(part): _decoded(part) for part in module.modules() if isinstance(part, QuantLinear)}
    wrapper = copy.deepcopy(module, decoded).float()
    if hasattr(wrapper, "unload_and_optionally_merge_module") and not isinstance(wrapper, BaseTunerLayer):
        if wrapper.disable_adapters:
            return _effective(wrapper.original_module)
        return _effective(wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None))
    if not wrapper.disable_adapters and not wrapper.merged:
        wrapper.merge(safe_merge=True)
    return wrapper.get_base_layer()


def _decoded(layer: QuantLinear) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(layer.dequantize(torch.float32))
    if layer.bias is not None:
        dense.bias = nn.Parameter(layer.bias.to(torch.float32, copy=True))
    return dense


def _fill(target: nn.Module, names: list[str], source: nn.Module, dtype: torch.dtype) -> None:
    for name in names:
        tensor: Tensor = getattr(source, name).detach()
        if name == "weight" and isinstance(target, Conv1D) and not isinstance(source, Conv1D):
            tensor = tensor.T
        if isinstance(getattr(target, name), nn.Parameter):
            setattr(target, name, nn.Parameter(tensor.to(dtype, copy=True).contiguous()))
        else:
            setattr(target, name, tensor.clone())
