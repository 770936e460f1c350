"""compressed-tensors checkpoints, which llm-compressor writes. `compressed_layouts` describes a layer's tensors.

Only the weights are read. Whatever the settings say of activations and the KV cache, those are not rounded here, and
their scales stay in the files, from which a merge copies them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.checkpoints.compressed_layouts import Fp8, Int8, Layout, Mxfp4, Nvfp4, PackedIntegers, Shape
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight

_LAYOUTS: dict[str, type[Layout]] = {
    "pack-quantized": PackedIntegers,
    "int-quantized": Int8,
    "float-quantized": Fp8,
    "nvfp4-pack-quantized": Nvfp4,
    "mxfp4-pack-quantized": Mxfp4,
}
_LARGEST_BLOCK = 2**16
_PARAMETERS = ("scale", "zero_point", "global_scale")  # of anything that is quantized, after its name


@dataclass(frozen=True)
class CompressedTensorsSettings:
    layouts: tuple[Layout, ...]
    quantizes_attention: bool
    file_stem = "model"

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        for key in ("transform_config", "moe_sparsity_config"):
            if config.get(key):
                raise QtrainError(f"a compressed-tensors checkpoint with a {key} is not supported")
        sparsity = config.get("sparsity_config") or {}
        if (storage := sparsity.get("format", "dense") if isinstance(sparsity, dict) else sparsity) != "dense":
            raise QtrainError(f"sparsity_config has the format {storage!r}, but only 'dense' storage is supported")
        if not isinstance(groups := config.get("config_groups"), dict) or not groups:
            raise QtrainError("the compressed-tensors settings have no config_groups")
        layouts = []
        for name, group in groups.items():
            with located(f"config_groups.{name}"):
                if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict | None):
                    raise QtrainError("it has no weights object")
                if weights is not None:  # attention's group has none
                    layouts.append(_parse_layout(group.get("format") or config.get("format"), weights))
        if not layouts:
            raise QtrainError("config_groups quantizes no weights; to load them as dense, remove quantization_config")
        return cls(tuple(layouts), bool(config.get("kv_cache_scheme")) or len(layouts) < len(groups))

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        for module, shape in shapes.items():
            self._pass_over_activations(tensors, module)
            if _is_quantized(tensors, module):
                layout = self._layout_of(tensors, module, shape)
                yield module, layout.read(tensors.take(f"{module}.{layout.codes_name}"), tensors, module, shape)
        if others := [name for name in tensors.remaining() if name.endswith(".weight_packed")]:
            raise QtrainError(f"{others[0]} belongs to no linear layer of the model that config.json describes")

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        layout = self._layout_of(stored, module, (weight.format.out_features, weight.format.in_features))
        return f"{module}.{layout.codes_name}", layout.write(weight)

    def _pass_over_activations(self, tensors: Tensors, module: str) -> None:
        of_attention = [f"{module.rpartition('.')[0]}.{name}" for name in "qkv" if self.quantizes_attention]
        for name, parameter in itertools.product([f"{module}.input", f"{module}.output", *of_attention], _PARAMETERS):
            tensors.take_optional(f"{name}_{parameter}")

    def _layout_of(self, tensors: Tensors, module: str, shape: Shape) -> Layout:
        """The tensors are a better guide than `targets`, whose module names change with transformers' releases."""
        layouts = [own for own in self.layouts if f"{module}.{own.codes_name}" in tensors] or list(self.layouts)
        codes = tensors.peek(name := f"{module}.{layouts[0].codes_name}")
        layouts = _agreeing(f"{name} is", codes.dtype, {own: own.codes_dtype for own in layouts})
        layouts = _agreeing(f"{name} has shape", [*codes.shape], {own: [*own.codes_shape(shape)] for own in layouts})
        scales = tensors.peek(name := f"{module}.weight_scale")
        found = [1, 1] if scales.shape in ((), (1,)) else [*scales.shape]
        layouts = _agreeing(f"{name} has shape", found, {own: [*own.scales_shape(shape)] for own in layouts})

        def reading(own: Layout) -> tuple[object, ...]:
            return type(own), own.bits, *(min(step or size, size) for step, size in zip(own.block, shape, strict=True))

        if len(set(map(reading, layouts))) > 1:
            raise QtrainError(f"{name} fits several config_groups that differ in bits or group_size")
        symmetric, act_order = any(own.symmetric for own in layouts), all(own.act_order for own in layouts)
        return replace(layouts[0], symmetric=symmetric, act_order=act_order)  # it requires only what all do


def _parse_layout(name: object, weights: dict[str, Any]) -> Layout:
    if name == "naive-quantized":  # the same tensors, where the activations are of another type or not quantized
        name = "float-quantized" if weights.get("type") == "float" else "int-quantized"
    if not (kind := _LAYOUTS.get(str(name))):
        raise QtrainError(f"the format {name!r} is not supported; qtrain reads {', '.join(_LAYOUTS)}")
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    weights = {"type": "int", "symmetric": True, **weights, "strategy": strategy}
    for key, supported in kind.supported.items():
        if (value := weights.get(key)) not in supported:
            raise QtrainError(
                f"the weights' {key} is {value!r}; in {name} qtrain reads {', '.join(map(repr, supported))}"
            )
    act_order = weights.get("actorder") in ("group", "dynamic", True)
    return kind(int(weights["num_bits"]), _parse_block(weights), bool(weights["symmetric"]), act_order)


def _parse_block(weights: dict[str, Any]) -> tuple[int | None, int | None]:
    if weights["strategy"] in ("tensor", "channel"):
        return (1 if weights["strategy"] == "channel" else None), None
    if weights["strategy"] != "block":
        if type(size := weights.get("group_size")) is not int or not 0 < size <= _LARGEST_BLOCK:
            raise QtrainError(f"group_size is {size!r}, not a number of inputs up to {_LARGEST_BLOCK:,}")
        return 1, size
    match block := weights.get("block_structure"):
        case [int(rows), int(columns)] if min(rows, columns) > 0 and max(rows, columns) <= _LARGEST_BLOCK:
            return int(rows), int(columns)
    raise QtrainError(f"block_structure is {block!r}, not two whole numbers from 1 to {_LARGEST_BLOCK:,}")


def _is_quantized(tensors: Tensors, module: str) -> bool:
    if tensors.holds_packed(module, "weight_packed", "weight_shape") or f"{module}.weight_scale" in tensors:
        return True
    return (name := f"{module}.weight") in tensors and tensors.peek(name).dtype in (torch.int8, torch.float8_e4m3fn)


def _agreeing(claim: str, found: object, implied: dict[Layout, Any]) -> list[Layout]:
    if found not in implied.values():
        options = " or ".join(dict.fromkeys(map(str, implied.values())))
        raise QtrainError(f"{claim} {found}, but config.json implies {options}")
    return [layout for layout, option in implied.items() if option == found]
