"""AutoRound's integer checkpoints. Their tensors are GPTQ's or AWQ's, as `packing_format` says, mostly without g_idx.

`extra_config` gives some modules other settings, by name or by pattern. Those names change with transformers' releases,
so each layer takes the settings that fit its tensors, and one without packed tensors is dense.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from qtrain.checkpoints.awq import AwqSettings
from qtrain.checkpoints.gptq import GptqSettings
from qtrain.checkpoints.quantization import Quantization
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.gptq import BIT_WIDTHS
from qtrain_kernels.sizes import ceil_div

_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_ROTATIONS = ("rotation_config", "spinquant_config")  # of the activations, as the model runs


@dataclass(frozen=True)
class AutoRoundSettings:
    layout: str
    bits: int  # of most layers
    group_sizes: frozenset[int]  # -1 for one group of all the inputs
    symmetric: bool  # in every layer
    file_stem = "model"

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        extra = config.get("extra_config") or {}
        if not isinstance(extra, dict) or not all(isinstance(own, dict) for own in extra.values()):
            raise QtrainError("extra_config must map each module to a JSON object")
        if rotations := [key for key in _ROTATIONS for own in (config, *extra.values()) if own.get(key)]:
            raise QtrainError(f"an AutoRound checkpoint with a {rotations[0]} is not supported")
        places = {"quantization_config": config} | {f"extra_config.{name}": config | own for name, own in extra.items()}
        if not (schemes := {place: own for place, own in places.items() if own.get("bits") not in (16, 32)}):
            raise QtrainError(f"bits is {config['bits']}, so no layer is quantized; remove quantization_config")

        symmetric = all(own.get("sym") for own in schemes.values())
        # Early files name no packing. If they are symmetric, the zero points show whether this guess is right.
        packing = config.get("packing_format") or ("auto_round:auto_gptq" if symmetric else None)
        if not (layout := _LAYOUTS.get(str(packing))):
            raise QtrainError(
                f"AutoRound's packing_format {packing!r} is not supported; "
                "qtrain reads 'auto_round:auto_gptq', 'auto_round:auto_awq' and 'auto_round'"
            )
        for place, scheme in schemes.items():
            with located(place):
                _check_scheme(scheme, (4,) if layout == "awq" else BIT_WIDTHS)
        bits = int(next(iter(schemes.values()))["bits"])
        return cls(layout, bits, frozenset(own["group_size"] for own in schemes.values()), symmetric)

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        for module, shape in shapes.items():
            if tensors.holds_packed(module, "qweight", "qzeros", "scales"):
                yield from self._packing(tensors, module, shape[1]).read_weights(tensors, {module: shape})

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        return self._packing(stored, module, weight.format.in_features).stored_codes(module, weight, stored)

    def _packing(self, tensors: Tensors, module: str, in_features: int) -> Quantization:
        scales = tensors.peek(name := f"{module}.scales")
        sizes = {in_features if size == -1 else min(size, in_features) for size in self.group_sizes}
        fitting = [size for size in sizes if scales.shape[:1] == (ceil_div(in_features, size),)]
        if len(fitting) != 1:
            raise QtrainError(
                f"{name} has shape {list(scales.shape)}, which for {in_features} inputs fits "
                f"{'several' if fitting else 'none'} of the group sizes in config.json, {sorted(self.group_sizes)}"
            )
        if self.layout == "awq":
            return AwqSettings(fitting[0], symmetric=False)
        return GptqSettings(self.bits, fitting[0], False, self.symmetric, self.layout, self.file_stem, None)


def _check_scheme(scheme: dict[str, Any], widths: tuple[int, ...]) -> None:
    if not str(data_type := scheme.get("data_type") or "int").startswith("int"):
        raise QtrainError(f"data_type is {data_type!r}, but qtrain reads only AutoRound's 'int'")
    if (bits := scheme.get("bits")) not in widths:
        raise QtrainError(f"bits is {bits!r}, but in this packing_format qtrain reads {', '.join(map(str, widths))}")
    if type(size := scheme.get("group_size")) is not int or (size < 1 and size != -1):
        raise QtrainError(f"group_size is {size!r}, not a number of inputs or -1")
