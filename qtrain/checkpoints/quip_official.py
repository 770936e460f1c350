"""QuIP# checkpoints as its authors' code writes them, with q, k and v in one matrix, and up and gate in another.

The output transform mixes all of a matrix's rows, so it cannot be split. Its layers share it, and each reads its part.

    Qidxs          the codes (see `formats.quip_packing`)
    SU, SV         [in] and [out], of any real values
    Wscale         a scalar
    fuse_scales    one more for each part
    scaleWH        [in], with rescale_WH: divides the input
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError
from qtrain.formats import quip_packing
from qtrain.formats.base import Weight
from qtrain.formats.hadamard_factors import fixed_factor
from qtrain.formats.quip import RESIDUAL_SCALES, Quip, bits_of, codes_of, quip_weight, side, split_width
from qtrain.layers.guards import FrozenParameter
from qtrain_kernels.quip.codebook import Codes

FUSED_LAYERS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "upgate_proj": ("up_proj", "gate_proj")}
_FACTOR_ORDERS = (12, 20, 28, 36, 52, 60, 108, 116, 124, 140, 156, 172)
_LEAST_DIVISOR = 0.001  # real ones are above 1
_CODEBOOK_VERSIONS = {2: 1, 3: 0, 4: 1}
_CODEBOOK_IDS = {2: 7, 3: 18, 4: 17}


@dataclass(frozen=True)
class OfficialQuipSettings:
    bits: int
    residual_scale: float
    rescales_inputs: bool
    original_model: str | None  # where the tokenizer is, since the folder has none
    file_stem = "model"

    @classmethod
    def parse(cls, params: dict[str, Any], original_model: str | None) -> Self:
        bits = bits_of(params.get("codebook"))
        for name, default, current in [
            ("codebook_version", 0, _CODEBOOK_VERSIONS[bits]),
            ("model_version", None, 1),
            ("fused", True, True),
            ("lora_rank", 0, 0),
            ("outlier_channel_split", False, False),
        ]:
            if (value := params.get(name, default)) != current:
                raise QtrainError(
                    f"quip_params has {name}={value!r}, a form that QuIP# has abandoned; qtrain reads {current!r}"
                )
        divisor = params.get("resid_scale_override", -1)
        if not isinstance(divisor, int | float) or not (divisor <= 0 or divisor >= _LEAST_DIVISOR):
            raise QtrainError(f"resid_scale_override is {divisor!r}, not a number of at least {_LEAST_DIVISOR}, or -1")
        if not isinstance(original_model, str | None):
            raise QtrainError(f"_name_or_path is {original_model!r}, not a model's name")
        scale = 1 / divisor if divisor > 0 else RESIDUAL_SCALES[bits]
        return cls(bits, scale, bool(params.get("rescale_WH")), original_model)

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        for name in [name for name in tensors.remaining() if name.endswith(".Qidxs")]:
            module = name.removesuffix(".Qidxs")
            parent, _, child = module.rpartition(".")
            parts = [f"{parent}.{part}" for part in FUSED_LAYERS[child]] if child in FUSED_LAYERS else [module]
            if any(part not in shapes for part in parts):
                raise QtrainError(f"the model that config.json describes has no place for the tensor {name}")
            widths = [shapes[part][0] for part in parts]
            form, stored = self._read_matrix(tensors, module, widths, shapes[parts[0]][1])
            assert isinstance(form, Quip)
            shared = [FrozenParameter(tensor, requires_grad=False) for tensor in stored]
            for index, part in enumerate(parts):
                yield part, Weight(form.part(sum(widths[:index]), widths[index]), shared)

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        parent, _, child = module.rpartition(".")
        fused = next((f"{parent}.{name}.Qidxs" for name, parts in FUSED_LAYERS.items() if child in parts), "")
        return fused if fused in stored else f"{module}.Qidxs", quip_packing.pack_official(*codes_of(weight))

    def _read_matrix(self, tensors: Tensors, module: str, widths: list[int], columns: int) -> Weight:
        if (rows := sum(widths)) % 16 or columns % 64:
            raise QtrainError(f"{module} is {rows} by {columns}, which this layout's tiles of 16 by 64 do not divide")
        packed = tensors.take_exactly(f"{module}.Qidxs", torch.int64, (rows, columns * self.bits // 64))
        stored_id = tensors.take_optional(f"{module}.codebook_id")
        if stored_id is not None and (stored_id != _CODEBOOK_IDS[self.bits]).any():
            raise QtrainError(f"{module}.codebook_id is {stored_id.tolist()}, which is not quip_params' codebook")

        in_signs, out_signs = (
            tensors.take_reals(f"{module}.SU", (columns,)),
            tensors.take_reals(f"{module}.SV", (rows,)),
        )
        if self.rescales_inputs:
            if not (divisors := tensors.take_reals(f"{module}.scaleWH", (columns,))).all():
                raise QtrainError(f"{module}.scaleWH holds a zero; the checkpoint is damaged")
            in_signs = in_signs / divisors
        if len(widths) > 1:
            part_scales = tensors.take_reals(f"{module}.fuse_scales", (len(widths),))
            out_signs = out_signs * part_scales.repeat_interleave(torch.tensor(widths))
        scale = float(tensors.take_reals(f"{module}.Wscale", ()))
        return quip_weight(
            side(in_signs, columns, _factor(module, columns)),
            Codes(*quip_packing.unpack_official(packed, self.bits), self.residual_scale, scale),
            side(out_signs, rows, _factor(module, rows)),
        )


def _factor(module: str, width: int) -> Tensor | None:
    if (odd := split_width(width)[0]) == 1:
        return None
    if 4 * odd not in _FACTOR_ORDERS:
        raise QtrainError(f"{module} has a width of {width}, for which the official QuIP# layout has no transform")
    return fixed_factor(4 * odd, is_official=True)
