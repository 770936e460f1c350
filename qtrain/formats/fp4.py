"""MXFP4 and NVFP4. `qtrain_kernels.fp4` gives the layout.

NVFP4's one divisor is held as a gain for each output, as the bits of float32. So it shards like any other tensor, and
no kernel divides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.formats.base import Format, Weight
from qtrain.formats.grid import Grid, Levels
from qtrain_kernels import fp4
from qtrain_kernels.bit_packing import pack, unpack
from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.tables import as_tensor


@dataclass(frozen=True)
class Fp4(Format):
    has_gains: bool
    code_bits = 4

    @property
    def name(self) -> str:
        return "NVFP4" if self.has_gains else "MXFP4"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return ("words", "scale_bytes", *("gain_bits",) * self.has_gains)

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        fp4.decode(out, self.codes(tensors))

    def tile_decoder(self, tensors: Sequence[Tensor]) -> TileDecoder:
        return fp4.tile_decoder(self.codes(tensors))

    def grid(self, tensors: Sequence[Tensor]) -> Grid:
        stored, codes = self.codes(tensors), unpack(tensors[0], 4, self.in_features).T
        scales = fp4.group_scales(stored).T.repeat_interleave(stored.group_size, dim=1)[:, : self.in_features]
        table = as_tensor(fp4.VALUES, codes.device)
        return _Fp4Levels(codes, table, scales, lambda codes: [pack(codes.T, 4), *tensors[1:]])

    def codes(self, tensors: Sequence[Tensor]) -> fp4.Fp4Codes:
        return fp4.Fp4Codes(tensors[0], tensors[1], tensors[2].view(torch.float32) if self.has_gains else None)


class _Fp4Levels(Levels):
    def spacing(self, codes: Tensor, at: Any = ...) -> Tensor:
        """The gaps double at 2 and at 4, where their mean would reach half way from the next value down to another."""
        return super().spacing(codes, at).mul_(0.9)


def fp4_weight(pairs: Tensor, scales: Tensor, divisor: Tensor | None = None) -> Weight:
    """From bytes `[out, in / 2]`, each with its first code in the low nibble, and one-byte scales `[out, groups]`.

    With a float32 `divisor` it is NVFP4, and without one MXFP4.
    """
    words = F.pad(pairs, (0, -pairs.shape[1] % 4)).flatten().view(torch.int32).view(len(pairs), -1)
    gains = [] if divisor is None else [divisor.reciprocal().repeat(len(pairs)).view(torch.int32)]
    tensors = [words.T.contiguous(), scales.view(torch.uint8).T.contiguous(), *gains]
    form = Fp4(len(pairs), 2 * pairs.shape[1], bool(gains))
    if not (fp4.group_scales(form.codes(tensors)) * max(fp4.VALUES)).isfinite().all():
        raise QtrainError("weight_scale holds NaN, or gives weights beyond float32; the checkpoint is damaged")
    return Weight(form, tensors)
