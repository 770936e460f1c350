"""compressed-tensors checkpoints in the pack-quantized format: llm-compressor's W4A16 and W8A16.

    weight_packed       int32 [N, ceil(K * bits / 32)]   codes, packed along the inputs
    weight_scale        float [N, G]
    weight_shape        int   [2]                        N and K
    weight_zero_point   int32 [ceil(N * bits / 32), G]   packed along the outputs; only if asymmetric
    weight_g_idx        int32 [K]                        each input's group; only with actorder "group"

Codes and zero points are signed numbers with `2 ** (bits - 1)` added, which cancels in their difference. So these are
the grouped-integer format's tensors, transposed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.grouped_int import grouped_int_weight, words_of
from qtrain_kernels.bit_packing import unpack, word_count
from qtrain_kernels.runtime import ceil_div


@dataclass(frozen=True)
class Scheme:
    """One entry of `config_groups`."""

    bits: int
    group_size: int | None  # None for one scale to each output
    symmetric: bool
    act_order: bool

    @classmethod
    def parse(cls, group: Any, default_format: object) -> Self:
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            raise QtrainError("it has no weights object")
        if (layout := group.get("format") or default_format) != "pack-quantized":
            raise QtrainError(f"the compressed-tensors format {layout!r} is not supported; use a 'pack-quantized' file")
        for key in ("input_activations", "output_activations"):
            if group.get(key):
                raise QtrainError(f"{key} is set, but qtrain reads only W4A16 and W8A16, which quantize no activations")
        strategy = weights.get("strategy") or ("channel" if weights.get("group_size") == -1 else "group")
        for key, value, supported in [
            ("type", weights.get("type", "int"), ("int",)),
            ("num_bits", weights.get("num_bits"), (4, 8)),
            ("strategy", strategy, ("group", "channel")),
        ]:
            if value not in supported:
                raise QtrainError(f"the weights' {key} is {value!r}; qtrain reads {' and '.join(map(repr, supported))}")
        group_size = weights.get("group_size") if strategy == "group" else None
        if strategy == "group" and (type(group_size) is not int or group_size < 1):
            raise QtrainError(f"group_size is {group_size!r}, not a number of inputs")
        act_order = weights.get("actorder") in ("group", "dynamic", True)
        return cls(int(weights["num_bits"]), group_size, bool(weights.get("symmetric", True)), act_order)

    def inputs_per_group(self, in_features: int) -> int:
        return min(self.group_size or in_features, in_features)

    def shapes(self, out_features: int, in_features: int) -> dict[str, tuple[int, int]]:
        return {
            "weight_packed": (out_features, word_count(in_features, self.bits)),
            "weight_scale": (out_features, ceil_div(in_features, self.inputs_per_group(in_features))),
        }


@dataclass(frozen=True)
class CompressedTensorsSettings:
    schemes: tuple[Scheme, ...]
    file_stem = "model"

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        for key in ("transform_config", "kv_cache_scheme", "moe_sparsity_config"):
            if config.get(key):
                raise QtrainError(f"a compressed-tensors checkpoint with a {key} is not supported")
        sparsity = config.get("sparsity_config") or {}
        if (storage := sparsity.get("format", "dense") if isinstance(sparsity, dict) else sparsity) != "dense":
            raise QtrainError(f"sparsity_config has the format {storage!r}, but only 'dense' storage is supported")
        if not isinstance(groups := config.get("config_groups"), dict) or not groups:
            raise QtrainError("the compressed-tensors settings have no config_groups")
        schemes = []
        for name, group in groups.items():
            with located(f"config_groups.{name}"):
                schemes.append(Scheme.parse(group, config.get("format")))
        return cls(tuple(schemes))

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        for module, shape in shapes.items():
            if tensors.holds_packed(module, "weight_packed", "weight_scale", "weight_shape"):
                yield module, self._read_weight(tensors, module, shape)
        if others := [name for name in tensors.remaining() if name.endswith(".weight_packed")]:
            raise QtrainError(f"{others[0]} belongs to no linear layer of the model that config.json describes")

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        return f"{module}.weight_packed", words_of(weight).T

    def _read_weight(self, tensors: Tensors, module: str, shape: tuple[int, int]) -> Weight:
        out_features, in_features = shape
        if (stored := tensors.take_shaped(f"{module}.weight_shape", (2,)).tolist()) != list(shape):
            raise QtrainError(f"{module}.weight_shape holds {stored}, but config.json implies {list(shape)}")
        schemes = self._schemes_that_fit(tensors, module, shape)
        bits, shapes = schemes[0].bits, schemes[0].shapes(*shape)
        words = tensors.take_exactly(f"{module}.weight_packed", torch.int32, shapes["weight_packed"])
        scales = tensors.take_floats(f"{module}.weight_scale", shapes["weight_scale"])
        group_count = scales.shape[1]

        if (name := f"{module}.weight_zero_point") in tensors or not any(scheme.symmetric for scheme in schemes):
            packed = tensors.take_exactly(name, torch.int32, (word_count(out_features, bits), group_count))
            zeros = unpack(packed, bits, out_features)
        else:
            zeros = torch.full(scales.shape, 2 ** (bits - 1))
        if (name := f"{module}.weight_g_idx") in tensors or all(scheme.act_order for scheme in schemes):
            groups = _take_groups(tensors, name, in_features, group_count)
        else:
            groups = torch.arange(in_features) // schemes[0].inputs_per_group(in_features)
        return grouped_int_weight(words.T, scales.T, zeros.T, groups, bits)

    def _schemes_that_fit(self, tensors: Tensors, module: str, shape: tuple[int, int]) -> list[Scheme]:
        """The tensors are a better guide than `targets`, whose module names change with transformers' releases."""
        schemes = list(self.schemes)
        for key in ("weight_packed", "weight_scale"):
            stored, allowed = tensors.peek(f"{module}.{key}").shape, [scheme.shapes(*shape)[key] for scheme in schemes]
            if stored not in allowed:
                implied = " or ".join(str(list(option)) for option in dict.fromkeys(allowed))
                raise QtrainError(f"{module}.{key} has shape {list(stored)}, but config.json implies {implied}")
            schemes = [scheme for scheme, option in zip(schemes, allowed, strict=True) if option == stored]
        if len({(scheme.bits, scheme.inputs_per_group(shape[1])) for scheme in schemes}) > 1:
            raise QtrainError(f"{module}.weight_scale fits several config_groups that differ in bits or group_size")
        return schemes


def _take_groups(tensors: Tensors, name: str, in_features: int, group_count: int) -> Tensor:
    groups = tensors.take_exactly(name, torch.int32, (in_features,))
    if groups.min() < 0 or groups.max() >= group_count:
        raise QtrainError(f"{name} must lie between 0 and {group_count - 1}, the groups that weight_scale has")
    return groups
