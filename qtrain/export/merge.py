"""Merges adapters into a dense copy of the base."""

import copy
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints.config import fit_to_save
from qtrain.checkpoints.experts import ExpertWeights, expert_weights
from qtrain.checkpoints.load import resolve_dtype
from qtrain.checkpoints.skeleton import build_skeleton, configs_in
from qtrain.checkpoints.tensors import is_finite
from qtrain.checkpoints.text_model import drop_absent_towers
from qtrain.engine.engine import engine_of
from qtrain.engine.optimize import learns_a_prompt
from qtrain.errors import QtrainError, located
from qtrain.export.experts import AdaptedExperts
from qtrain.export.narrowing import narrowed
from qtrain.layers.deferred import ATTENTION
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.experts.share import held_shares
from qtrain.layers.linear import QuantLinear
from qtrain.layers.packed import Packed
from qtrain.model_parts import is_classifier, language_model_of

LateStacks = dict[str, Callable[[], Tensor]]  # by their Parameters' names


@torch.no_grad()
def merge(model: nn.Module, dtype: torch.dtype | str | None = None) -> PreTrainedModel:
    """Return a plain transformers model with the active adapters added to its decoded weights.

    Each weight is summed in float32 and rounded once, stochastically, so that 16 bits keep a small update. `model`
    stays as it was, so its device must hold both.

    Args:
        model: a PEFT model over a quantized or dense base, or a base alone.
        dtype: bfloat16, float16 or float32; by default the model's.
    """
    dense, stacks = merge_but_experts(model, dtype)
    for name, make in stacks.items():
        _set(dense, name, make())
    return dense.to(mergeable_model(model).get_input_embeddings().weight.device)


@torch.no_grad()
def merge_but_experts(model: nn.Module, dtype: torch.dtype | str | None) -> tuple[PreTrainedModel, LateStacks]:
    """The experts' weights, which are nearly all of a mixture, stay empty, and come with a way to make each."""
    if engine := engine_of(source := mergeable_model(model)):
        engine.graphs.release()
    embedding = source.get_input_embeddings().weight
    dtype = resolve_dtype(dtype or source.config.dtype or embedding.dtype, embedding.device)

    dense = untied_skeleton(source, dtype)
    stacks: LateStacks = {own.name: partial(_merged_stack, source, own, dtype) for own in expert_weights(dense)}
    fill_merged(dense.named_modules(), source, dtype, omitted=stacks)
    if stays_tied(source, dense):
        dense.config.tie_word_embeddings = True
        dense.all_tied_weights_keys = dense.get_expanded_tied_weights_keys(all_submodels=True)
        dense.tie_weights()
    if not is_classifier(source):
        dense.generation_config = fit_to_save(source.generation_config)
    return dense, stacks


@contextmanager
def supplying(dense: PreTrainedModel, stacks: LateStacks) -> Iterator[None]:
    """Let the model run, with each layer's experts made for their call alone."""

    def swap(name: str, make: Callable[[], Tensor], *_: object) -> None:
        _set(dense, name, make())

    with ExitStack() as hooks:
        for name, make in stacks.items():
            experts, empty = dense.get_submodule(name.rpartition(".")[0]), dense.get_parameter(name)
            hooks.enter_context(experts.register_forward_pre_hook(partial(swap, name, make)))
            hooks.enter_context(experts.register_forward_hook(partial(swap, name, empty.detach)))
        yield


def mergeable_model(model: nn.Module) -> PreTrainedModel:
    if learns_a_prompt(model):
        raise QtrainError("a learned prompt is not a change of weights, so it cannot be merged; keep the adapter")
    if held_shares(model):
        raise QtrainError("this rank holds only a share of the experts; save the adapter, and merge it in one process")
    return language_model_of(model)


def untied_skeleton(source: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    config = copy.deepcopy(source.config)
    config.tie_word_embeddings = False
    for part in configs_in(config):
        if part._attn_implementation == ATTENTION:  # which only this process knows
            part._attn_implementation = "sdpa"
    skeleton = build_skeleton(config, dtype, is_classifier(source)).eval()
    drop_absent_towers(skeleton, dict(source.named_parameters()))
    return skeleton


def fill_merged(
    targets: Iterable[tuple[str, nn.Module]], source: PreTrainedModel, dtype: torch.dtype, omitted: Container[str] = ()
) -> None:
    """Give each of a skeleton's modules its own tensors, from the module of that name in `source`."""
    for name, target in targets:
        if keys := [key for key in target.state_dict() if "." not in key and f"{name}.{key}" not in omitted]:
            module = _module_at(source, name)
            with located(name):
                read = _reader(module, isinstance(target, Conv1D))
                for key in keys:
                    if isinstance(getattr(target, key), nn.Parameter):
                        _set(target, key, _cast(key, read(key), module, dtype))
                    else:
                        setattr(target, key, read(key).clone())


def stays_tied(source: PreTrainedModel, dense: PreTrainedModel) -> bool:
    """Training the head or the embedding parts them; a tie in the saved config would then drop the head."""
    tied = getattr(source.config, "tie_word_embeddings", False) and not is_classifier(source)
    return tied and torch.equal(dense.get_output_embeddings().weight, dense.get_input_embeddings().weight)


@torch.no_grad()
def _merged_stack(source: PreTrainedModel, weights: ExpertWeights, dtype: torch.dtype) -> Tensor:
    module, name = source.get_submodule(weights.module), weights.projection
    with located(weights.module):
        return _cast(name, _reader(module, as_conv1d=False)(name), module, dtype)


def _module_at(source: nn.Module, path: str) -> nn.Module:
    """The wrappers of experts hide their children."""
    parent, _, name = path.rpartition(".")
    adapted = AdaptedExperts.of(source.get_submodule(parent))
    return adapted.experts.get_submodule(name) if adapted else source.get_submodule(path)


def _reader(module: nn.Module, as_conv1d: bool) -> Callable[[str], Tensor]:
    """Of its merged tensors, by name. Experts' are made only as they are asked for."""
    if adapted := AdaptedExperts.of(module):
        return adapted.merged
    layer = _effective(module)

    def read(name: str) -> Tensor:
        tensor: Tensor = getattr(layer, name).detach()
        return tensor.T if name == "weight" and as_conv1d and not isinstance(layer, Conv1D) else tensor

    return read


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


def _cast(name: str, tensor: Tensor, owner: nn.Module, dtype: torch.dtype) -> Tensor:
    """A copy. Only what may have been trained is rounded stochastically."""
    is_wrapped = isinstance(owner, BaseTunerLayer | AuxiliaryTrainingWrapper)
    if not is_finite(value := narrowed(tensor, dtype) if is_wrapped else tensor.to(dtype, copy=True)):
        raise QtrainError(f"{name} holds NaN, or is too large for {value.dtype}; is the adapter damaged?")
    return value.contiguous()


def _set(root: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(path), attribute, nn.Parameter(value))
