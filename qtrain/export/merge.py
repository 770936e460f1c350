"""Merges adapters into a dense copy of the base."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints.config import fit_to_save
from qtrain.checkpoints.load import resolve_dtype
from qtrain.checkpoints.skeleton import build_skeleton, configs_in
from qtrain.checkpoints.tensors import is_finite
from qtrain.checkpoints.text_model import drop_absent_towers
from qtrain.engine.engine import engine_of
from qtrain.engine.optimize import learns_a_prompt
from qtrain.errors import QtrainError, located
from qtrain.export.narrowing import narrowed
from qtrain.layers.deferred import ATTENTION
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.linear import QuantLinear
from qtrain.layers.packed import Packed
from qtrain.model_parts import language_model_of


@torch.no_grad()
def merge(model: nn.Module, dtype: torch.dtype | str | None = None) -> PreTrainedModel:
    """Return a plain transformers model with the active adapters added to its decoded weights.

    Each weight is summed in float32 and rounded once, stochastically, so that 16 bits keep a small update. `model`
    stays as it was, so its device must hold both.

    Args:
        model: a PEFT model over a quantized or dense base, or a base alone.
        dtype: bfloat16, float16 or float32; by default the model's.
    """
    if engine := engine_of(source := mergeable_model(model)):
        engine.graphs.release()
    embedding = source.get_input_embeddings().weight
    dtype = resolve_dtype(dtype or source.config.dtype or embedding.dtype, embedding.device)

    dense = untied_skeleton(source, dtype)
    fill_merged(dense.named_modules(), source, dtype)
    if stays_tied(source, dense):
        dense.config.tie_word_embeddings = True
        dense.all_tied_weights_keys = dense.get_expanded_tied_weights_keys(all_submodels=True)
        dense.tie_weights()
    dense.generation_config = fit_to_save(source.generation_config)
    return dense.to(embedding.device).eval()


def mergeable_model(model: nn.Module) -> PreTrainedModel:
    if learns_a_prompt(model):
        raise QtrainError("a learned prompt is not a change of weights, so it cannot be merged; keep the adapter")
    return language_model_of(model)


def untied_skeleton(source: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    config = copy.deepcopy(source.config)
    config.tie_word_embeddings = False
    for part in configs_in(config):
        if part._attn_implementation == ATTENTION:  # which only this process knows
            part._attn_implementation = "sdpa"
    skeleton = build_skeleton(config, dtype).eval()
    drop_absent_towers(skeleton, dict(source.named_parameters()))
    return skeleton


def fill_merged(targets: Iterable[tuple[str, nn.Module]], source: PreTrainedModel, dtype: torch.dtype) -> None:
    """Give each of a skeleton's modules its own tensors, from the module of that name in `source`."""
    for name, target in targets:
        if names := [key for key in target.state_dict() if "." not in key]:
            module = source.get_submodule(name)
            cast = narrowed if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) else _copied
            with located(name):
                _fill(target, names, _effective(module), partial(cast, dtype=dtype))


def stays_tied(source: PreTrainedModel, dense: PreTrainedModel) -> bool:
    """Training the head or the embedding parts them; a tie in the saved config would then drop the head."""
    tied = getattr(source.config, "tie_word_embeddings", False)
    return tied and torch.equal(dense.get_output_embeddings().weight, dense.get_input_embeddings().weight)


def _effective(module: nn.Module) -> nn.Module:
    """A plain layer that computes what `module` does. PEFT does its own merging, on a float32 copy."""
    if isinstance(module, Packed):
        return _decoded(module)
    if not isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        return module

    wrapper = _float32_copy(module)
    if isinstance(wrapper, AuxiliaryTrainingWrapper):
        if wrapper.disable_adapters and wrapper.original_module is not None:
            return _effective(wrapper.original_module)
        inner = wrapper.unload_and_optionally_merge_module(not wrapper.disable_adapters, True, adapter_names=None)
        return _effective(inner)
    wrapper.base_layer = _effective(wrapper.base_layer)  # adapters can be nested
    if not wrapper.disable_adapters and not wrapper.merged:
        try:
            wrapper.merge(safe_merge=True)
        except (RuntimeError, ValueError) as error:
            raise QtrainError(f"PEFT cannot merge this adapter, so keep it apart from its base: {error}") from error
    return wrapper.base_layer


def _float32_copy(module: nn.Module) -> Any:
    stand_ins: dict[int, object] = {id(p): _decoded(p) for p in module.modules() if isinstance(p, Packed)}
    # A layer's record of its arguments is only read, and can hold views of tied factors, which deepcopy refuses.
    stand_ins |= {id(p.kwargs): p.kwargs for p in module.modules() if "kwargs" in vars(p)}
    return copy.deepcopy(module, stand_ins).float()


def _decoded(layer: Packed) -> nn.Linear | nn.Embedding:
    if isinstance(layer, QuantEmbedding):
        return nn.Embedding.from_pretrained(layer.dequantize(torch.float32), padding_idx=layer.padding_idx)
    assert isinstance(layer, QuantLinear)
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(layer.dequantize(torch.float32))
    if layer.bias is not None:
        dense.bias = nn.Parameter(layer.bias.to(torch.float32, copy=True))
    return dense


def _copied(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True)


def _fill(target: nn.Module, names: list[str], source: nn.Module, cast: Callable[[Tensor], Tensor]) -> None:
    for name in names:
        tensor: Tensor = getattr(source, name).detach()
        if name == "weight" and isinstance(target, Conv1D) and not isinstance(source, Conv1D):
            tensor = tensor.T
        if isinstance(getattr(target, name), nn.Parameter):
            if not is_finite(value := cast(tensor)):
                raise QtrainError(f"{name} holds NaN, or is too large for {value.dtype}; is the adapter damaged?")
            setattr(target, name, nn.Parameter(value.contiguous()))
        else:
            setattr(target, name, tensor.clone())
