"""QuIP# checkpoints as QuIP-for-all writes them and aphrodite reads them: each linear layer on its own.

Qidxs                   the codes, padded where the transforms are (see `formats.quip_packing`)
SU, SV                  [in] and [out], of any real values; all ones if absent
Wscale                  a scalar, or with per_channel one for each row of the codes
had_left, had_right     with use_rand, the input's and the output's factor, of the order of the width's odd part
weight                  a scalar that means nothing
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats import quip_packing
from qtrain.formats.base import Weight
from qtrain.formats.hadamard_factors import fixed_factor
from qtrain.formats.quip import CODEBOOKS, RESIDUAL_SCALES, bits_of, codes_of, quip_weight, side, split_width
from qtrain_kernels.quip.codebook import Codes
from qtrain_kernels.sizes import next_power_of_2

_LARGEST_FIXED_ORDER = 252
_LARGEST_RESIDUAL_SCALE = 1000  # real ones are at most 1


@dataclass(frozen=True)
class QuipForAllSettings:
    bits: int
    residual_scale: float
    random_factors: bool
    per_channel: bool
    file_stem = "model"

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        bits = bits_of(config.get("codebook"))
        if "use_rand" not in config:
            raise QtrainError(
                "the QuIP# settings have no use_rand, so they date from before the codes' packing was settled in "
                "December 2023; quantize the model again"
            )
        for name in ("use_rand", "per_channel"):
            if config.get(name, False) not in (True, False):
                raise QtrainError(f"{name} is {config[name]!r}, not true or false")
        if config.get("rescale_WH"):
            raise QtrainError(
                "rescale_WH is set, and with it QuIP-for-all stores wrong weights, which no reader can repair; "
                "quantize the model again without it"
            )
        # The writer's default of -1 is no flag: it quantizes with that. Only null means the codebook's own.
        scale = RESIDUAL_SCALES[bits] if (given := config.get("opt_resid_scale", -1)) is None else given
        if not isinstance(scale, int | float) or not abs(scale) <= _LARGEST_RESIDUAL_SCALE:
            raise QtrainError(f"opt_resid_scale is {scale!r}, not a number or null")
        return cls(bits, float(scale), config["use_rand"], config.get("per_channel", False))

    def to_config(self, dense_modules: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "QUiP",
            "codebook": CODEBOOKS[self.bits],
            "codesz": 8,
            "idx_dtype": str(self._index_dtype),
            "use_rand": self.random_factors,
            "per_channel": self.per_channel,
            "merge_suv": False,
            "rescale_WH": False,
            "opt_resid_scale": self.residual_scale if self.bits > 2 else None,
            "modules_to_not_convert": dense_modules or None,
        }

    @property
    def input_multiple(self) -> int:
        """Rows of codes end on a word."""
        return 32 if self.bits == 3 else 8

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        for module, shape in shapes.items():
            if f"{module}.Qidxs" in tensors:
                tensors.take_optional(f"{module}.weight")
                yield module, self._read_weight(tensors, module, *shape)

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        return f"{module}.Qidxs", quip_packing.pack(*codes_of(weight))

    def _read_weight(self, tensors: Tensors, module: str, out_features: int, in_features: int) -> Weight:
        columns, in_factor = self._transform(tensors, module, "had_left", in_features)
        rows, out_factor = self._transform(tensors, module, "had_right", out_features)
        if columns % self.input_multiple:
            raise QtrainError(f"{module} has {columns} inputs, and the codes need a multiple of {self.input_multiple}")
        words = columns * self.bits // (8 * self._index_dtype.itemsize)
        packed = tensors.take_exactly(f"{module}.Qidxs", self._index_dtype, (rows, words))

        in_signs, out_signs = (
            tensors.take_reals(f"{module}.{name}", (width,)) if f"{module}.{name}" in tensors else torch.ones(width)
            for name, width in [("SU", in_features), ("SV", out_features)]
        )
        scale = tensors.take_reals(f"{module}.Wscale", (rows,) if self.per_channel else ())
        return quip_weight(
            side(in_signs, columns, in_factor),
            Codes(*quip_packing.unpack(packed, self.bits), self.residual_scale, 1.0 if scale.ndim else float(scale)),
            side(out_signs, rows, out_factor, scale if scale.ndim else None),
        )

    def _transform(self, tensors: Tensors, module: str, factor_name: str, width: int) -> tuple[int, Tensor | None]:
        """Its size and its factor."""
        odd, power = split_width(width)
        if odd == 1:
            return width, None
        if self.random_factors:
            return width, tensors.take_reals(f"{module}.{factor_name}", (odd, odd))
        if power < 4 or 4 * odd > _LARGEST_FIXED_ORDER:
            return next_power_of_2(width), None
        with located(module):
            return width, fixed_factor(4 * odd, is_official=False)

    @property
    def _index_dtype(self) -> torch.dtype:
        return torch.int16 if self.bits == 2 else torch.int32
