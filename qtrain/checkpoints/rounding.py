"""Rounds a dense checkpoint's linear layers and experts as they load, with no calibration, and stores the result."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints import bitsandbytes, block_fp8, gptq
from qtrain.checkpoints.bare_weights import needed_dense
from qtrain.checkpoints.experts import ExpertWeights, expert_weights
from qtrain.checkpoints.quantization import PackedWeights, Rounded
from qtrain.checkpoints.skeleton import linear_shapes, out_by_in, router_shapes, stays_float32
from qtrain.checkpoints.tensors import Tensors
from qtrain.checkpoints.text_model import text_modules
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Format, Weight
from qtrain.formats.block_fp8 import BlockFp8, round_to_fp8
from qtrain.formats.grouped_int import GroupedInt, round_to_nearest
from qtrain.formats.nf4 import Nf4, round_to_nf4
from qtrain.formats.stack import Stack
from qtrain.formats.stack_rounding import stack_to_fp8, stack_to_nearest, stack_to_nf4
from qtrain.layers.experts.routers import router_linears
from qtrain.layers.streams import side_stream
from qtrain.model_parts import head_of
from qtrain.rules import EVERY, Rules, matches

Packed = TypeVar("Packed", Weight, Stack)

# At 4 bits, groups of 64 lose more than NF4 does (docs/checkpoints.md).
_INT4: dict[str, Any] = {"bits": 4, "group_size": 32}
_INT8: dict[str, Any] = {"bits": 8, "group_size": 128}
ROUNDINGS: dict[str, Callable[[Tensor], Weight]] = {
    "int4": partial(round_to_nearest, **_INT4),
    "int8": partial(round_to_nearest, **_INT8),
    "nf4": round_to_nf4,
    "fp8": round_to_fp8,
}
STACK_ROUNDINGS: dict[str, Callable[[Tensor], Stack]] = {
    "int4": partial(stack_to_nearest, **_INT4),
    "int8": partial(stack_to_nearest, **_INT8),
    "nf4": stack_to_nf4,
    "fp8": stack_to_fp8,
}
_WEIGHTS_AT_ONCE = 2**25  # of experts on a GPU, where rounding them takes some 16 bytes for each
_WRITERS = {GroupedInt: gptq, Nf4: bitsandbytes, BlockFp8: block_fp8}  # the standard checkpoint for each


def parse_rounding(quantize: object) -> Rules | None:
    """None if nothing is to be rounded."""
    rules = Rules.parse("quantize", "none" if quantize is None else quantize, [*ROUNDINGS, "none"])
    return rules if set(rules.choices.values()) - {"none"} else None


def rounded_weights(model: PreTrainedModel, tensors: Tensors, rules: Rules, device: torch.device) -> PackedWeights:
    """The head is rounded only if a rule names it, and a router or what transformers keeps in float32 never."""
    needed, aliases = needed_dense(model) | router_linears(model), defaultdict(list)
    experts = {weights.name: weights for weights in expert_weights(model)}
    for key, placeholder in model.named_parameters(remove_duplicate=False):
        aliases[placeholder].append(key)
    for name, choice in _choices(model, experts, rules).items():
        if choice == "none" or name in needed or stays_float32(model, f"{name}.weight"):
            continue
        if name in experts:
            yield name, [_in_own_blocks(partial(_rounded_stack, experts[name], tensors, choice, device), device)]
            continue
        is_head = (module := model.get_submodule(name)) is head_of(model)
        if is_head and not any(matches(pattern, name) for pattern in rules.choices if pattern != EVERY):
            continue
        # Each layer that shares a weight gets a rounded copy, as a tied head does of the embedding, which stays dense.
        if len(sharers := aliases.pop(module.weight, [])) > 1:
            tensors.tie(sharers)
        yield name, _in_own_blocks(partial(_rounded_layer, name, module, tensors, choice, device), device)


def _in_own_blocks(rounding: Callable[[], Packed], device: torch.device) -> Packed:
    """Left in a block that rounding has freed, a weight would keep the rest of it from the driver for good: 0.3 GiB for
    8B weights. The allocator keeps each stream's blocks apart."""
    if device.type != "cuda":
        return rounding()
    with torch.cuda.stream(side_stream(device, "rounding")):
        rounded = rounding()
    torch.cuda.synchronize(device)
    own = rounded._replace(tensors=[tensor.clone() for tensor in rounded.tensors])
    torch.cuda.synchronize(device)
    return own


def _rounded_layer(name: str, module: Any, tensors: Tensors, choice: str, device: torch.device) -> Weight:
    dense = tensors.take_floats(f"{name}.weight", module.weight.shape).to(device)
    with located(name):
        return ROUNDINGS[choice](out_by_in(module, dense))


def _rounded_stack(weights: ExpertWeights, tensors: Tensors, choice: str, device: torch.device) -> Stack:
    """Gate and up stay one matrix, and so one launch."""
    dense = weights.out_by_in(tensors.take_any_floats(weights.name, weights.parameter_shape))
    at_once = _WEIGHTS_AT_ONCE if device.type == "cuda" else 0  # a CPU is faster within its caches
    with located(weights.name):
        runs = [STACK_ROUNDINGS[choice](run.to(device)) for run in dense.split(at_once // dense[0].numel() or 1)]
    return Stack(runs[0].format, [torch.cat(parts) for parts in zip(*(run.tensors for run in runs), strict=True)])


def _choices(model: PreTrainedModel, experts: dict[str, ExpertWeights], rules: Rules) -> dict[str, str]:
    """A rule that matches in the text model stops there. So only one that is meant for a tower rounds that."""
    layers, text = [*linear_shapes(model), *experts], set(text_modules(model))
    text.update(name for name, weights in experts.items() if weights.module in text)
    in_text = [name for name in layers if name in text]
    own = {key: choice for key, choice in rules.choices.items() if not any(matches(key, name) for name in in_text)}
    chosen = {name: choice for name, choice in rules.choose(layers).items() if name in text}
    return chosen | Rules(rules.setting, own).choose(name for name in layers if name not in text)


def described(model: PreTrainedModel, layers: Mapping[str, Format | None], dtype: str) -> Rounded:
    """For the writer of a config. `dtype` names the dense checkpoint's.

    A `*` in a name stands for every expert. A layer that has no format, or is not named, is dense.
    """
    formats = {name: form for name, form in layers.items() if form}
    (first, form), *others = formats.items()
    for name, other in others:
        if type(other) is not type(form):
            raise QtrainError(
                f"{first} is {form.name} and {name} is {other.name}, and no one format holds both; "
                "merge with --format dense, or round all layers to nf4, to fp8, or to int4 and int8"
            )
    dense = [name for name in linear_shapes(model) | router_shapes(model) | dict(layers) if name not in formats]
    head = next(name for name, part in model.named_modules() if part is model.get_output_embeddings())
    is_transposed = isinstance(dict(model.named_modules()).get(first), Conv1D)
    return Rounded(formats, dense, head, is_transposed, dtype)


def rounded_config(model: Rounded) -> dict[str, Any]:
    """The `quantization_config` that goes with `rounded_tensors`."""
    form: Format = next(iter(model.formats.values()))
    return _WRITERS[type(form)].rounded_config(model)


def rounded_parts(weight: Weight, count: int) -> list[Weight]:
    """An expert's matrix as so many layers: its gate and its up, or itself."""
    form, tensors = weight
    if isinstance(form, Nf4):
        raise QtrainError("no standard checkpoint holds experts in NF4; merge with --format dense")
    rows = form.out_features // count
    if isinstance(form, BlockFp8) and count > 1 and rows % form.block_rows:
        raise QtrainError("gate and up share a block of FP8, so they cannot be stored apart; merge with --format dense")
    outputs = 0 if isinstance(form, BlockFp8) else 1
    parts = zip(*(tensor.chunk(count, outputs) for tensor in tensors), strict=True)
    return [Weight(replace(form, out_features=rows), [tensor.contiguous() for tensor in own]) for own in parts]


def rounded_tensors(weight: Weight, dtype: str) -> dict[str, Tensor]:
    """One layer's, by their names within it."""
    return _WRITERS[type(weight.format)].rounded_tensors(*weight, dtype)
