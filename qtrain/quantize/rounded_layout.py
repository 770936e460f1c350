"""Chooses the kind of checkpoint that holds a base which was rounded at load."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.compressed_writer import Scheme, compressed_config, compressed_layer
from qtrain.checkpoints.quantization import Rounded
from qtrain.checkpoints.rounding import described, rounded_config, rounded_tensors
from qtrain.errors import QtrainError
from qtrain.formats.base import Format, Weight
from qtrain.formats.block_fp8 import BlockFp8
from qtrain.formats.grouped_int import GroupedInt
from qtrain.quantize.vllm_rules import dividing_group, why_not_block_fp8, why_not_compressed


class Layout(NamedTuple):
    config: dict[str, Any]  # the `quantization_config`
    tensors: Callable[[Weight], dict[str, Tensor]]  # one layer's, by their names within it
    why_not_vllm: str | None  # as far as the layers decide that


def choose_layout(
    skeleton: PreTrainedModel,
    layers: Mapping[str, Format | None],
    stored_names: Mapping[str, str],
    dtype: str,
    as_gptq: bool,
) -> Layout:
    """Integers go into compressed-tensors if vLLM would load that, and else into GPTQ. Their values are the same."""
    model = described(skeleton, layers, dtype)
    form, reason = next(iter(model.formats.values())), None
    shapes = {name: (own.out_features, own.in_features) for name, own in model.formats.items()}
    if as_gptq and not isinstance(form, GroupedInt):
        raise QtrainError(f"layout is gptq, but GPTQ cannot hold {form.name}; leave it out")
    if isinstance(form, BlockFp8):
        reason = why_not_block_fp8(shapes, model.dense, form.block_rows)
    elif isinstance(form, GroupedInt) and not as_gptq:
        by_bits = _schemes_by_bits(model)
        schemes = dict.fromkeys(model.dense) | {name: by_bits[own.bits] for name, own in model.formats.items()}
        if not (reason := why_not_compressed(schemes, shapes)):
            return Layout(compressed_config(schemes, stored_names, model.head), partial(_compressed, by_bits), None)
    return Layout(rounded_config(model), partial(rounded_tensors, dtype=dtype), reason)


def _schemes_by_bits(model: Rounded) -> dict[int, Scheme]:
    """One size of group for each width, so that layers which vLLM fuses have the same."""
    schemes = {}
    for bits in {form.bits for form in model.formats.values()}:
        own = [form for form in model.formats.values() if form.bits == bits]
        size = dividing_group((form.group_size for form in own), (form.in_features for form in own))
        schemes[bits] = Scheme(bits, size, symmetric=False)
    return schemes


def _compressed(schemes: Mapping[int, Scheme], weight: Weight) -> dict[str, Tensor]:
    """Where groups are cut into smaller ones, each repeats the scale and the zero point."""
    form = weight.format
    assert isinstance(form, GroupedInt)
    scheme, (words, scales, zeros, groups) = schemes[form.bits], form.unsorted(weight.tensors)
    groups = groups[:: scheme.group_size]
    return compressed_layer(words, scales[groups], zeros[groups], form.in_features, scheme)
