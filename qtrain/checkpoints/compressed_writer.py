"""Writes integer codes as a new compressed-tensors checkpoint, in the format that it calls pack-quantized."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtrain.formats.base import Format, Weight
from qtrain.formats.grouped_int import GroupedInt
from qtrain_kernels.bit_packing import pack

_FORMAT = "pack-quantized"
_LARGEST_GROUP = 128  # in vLLM's Marlin kernels


class Scheme(NamedTuple):
    bits: int
    group_size: int  # which divides the inputs, or -1 for all of them
    symmetric: bool


# Every linear layer and router of a model, with None for a dense one. A `*` in a name stands for every expert.
Schemes = Mapping[str, Scheme | None]


def dividing_group(group_sizes: Iterable[int], inputs: Iterable[int]) -> int:
    """The largest size into which these groups can be cut, so that no layer ends in a short one."""
    return math.gcd(*group_sizes, *inputs, _LARGEST_GROUP)


def schemes_by_bits(formats: Iterable[Format]) -> dict[int, Scheme]:
    """For those that are rounded integers. Each width gets one size of group, so that layers can be fused."""
    integers, schemes = [form for form in formats if isinstance(form, GroupedInt)], {}
    for bits in {form.bits for form in integers}:
        own = [form for form in integers if form.bits == bits]
        size = dividing_group((form.group_size for form in own), (form.in_features for form in own))
        schemes[bits] = Scheme(bits, size, symmetric=False)
    return schemes


def compressed_config(schemes: Schemes, stored_names: Mapping[str, str], head: str | None = None) -> dict[str, Any]:
    """`stored_names` gives the checkpoint's name for each of the model's tensors.

    The commonest scheme is for all linear layers, and the others' are named. So is a quantized `head`, since
    vLLM does not count that as a linear layer.
    """
    targets: dict[Scheme | None, list[str]] = {None: []}
    ((usual, _),) = Counter(filter(None, schemes.values())).most_common(1)
    targets[usual] = ["Linear"]
    for layer, scheme in schemes.items():
        if scheme and layer == head:
            targets.setdefault(scheme, []).append(f"re:.*{re.escape(layer.rpartition('.')[2])}$")
        elif scheme != usual:
            targets.setdefault(scheme, []).extend(_targets_for(layer, stored_names))
    groups = [_group(scheme, names) for scheme, names in targets.items() if scheme]
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(targets[None])),
    }


def compressed_layer(words: Tensor, scales: Tensor, zeros: Tensor, inputs: int, scheme: Scheme) -> dict[str, Tensor]:
    """From the grouped-integer format's tensors, with true zero points."""
    shape = torch.tensor([words.shape[1], inputs])
    tensors = {"weight_packed": words.T, "weight_scale": scales.T, "weight_shape": shape}
    return tensors if scheme.symmetric else tensors | {"weight_zero_point": pack(zeros.T.int(), scheme.bits)}


def compressed_weight(weight: Weight, schemes: Mapping[int, Scheme]) -> dict[str, Tensor]:
    """Where its groups are cut into smaller ones, each repeats the scale and the zero point."""
    form = weight.format
    assert isinstance(form, GroupedInt)
    scheme, (words, scales, zeros, groups) = schemes[form.bits], form.unsorted(weight.tensors)
    groups = groups[:: scheme.group_size]
    return compressed_layer(words, scales[groups], zeros[groups], form.in_features, scheme)


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": scheme.bits, "symmetric": scheme.symmetric, "strategy": "channel"}
    if scheme.group_size > 0:
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    return {"targets": list(dict.fromkeys(targets)), "format": _FORMAT, "weights": weights}


def _targets_for(layer: str, stored_names: Mapping[str, str]) -> list[str]:
    """transformers knows a layer by its model's name for it, and vLLM by the checkpoint's."""
    module, of_experts, _ = layer.partition(".*.")
    weight = f"{layer.replace('*', '0')}.weight"
    paths = [module, stored_names.get(weight, weight).rsplit(".", 3 if of_experts else 1)[0]]
    return [rf"re:{re.escape(path)}\.\d+\..*" for path in paths] if of_experts else paths
