"""bitsandbytes' NF4 and FP4, which differ only in their table. `qtrain_kernels.nf4` gives the layout.

In a checkpoint the weight is flattened by rows, each byte has its first code in the high nibble, and blocks run on
from one row into the next. Here codes and scales lie as GPTQ's do. Real numbers are held as the bits of float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.formats.base import Format, Weight, require_finite
from qtrain.formats.grid import Grid, Levels
from qtrain_kernels import nf4
from qtrain_kernels.bit_packing import pack, unpack
from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.nf4 import Nested

_BLOCK_SIZE, _NESTED_BLOCK_SIZE = 64, 256
# Quantiles of the normal distribution (QLoRA, appendix E).
_NF4_TABLE = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# The scales' table spans seven decades, each cut into twice as many equal steps as the one below it.
_STEPS = [(0.1 + 0.9 * (i + 0.5) / 2**decade) * 10.0 ** (decade - 6) for decade in range(7) for i in range(2**decade)]
_NESTED_TABLE = (*(-step for step in reversed(_STEPS)), 0.0, *_STEPS, 1.0)


@dataclass(frozen=True)
class Nf4(Format):
    kind: str  # "nf4" or "fp4"
    block_size: int
    nested_span: int  # the weights whose scales share a scale; 0 without double quantization
    table: tuple[float, ...] = field(repr=False)
    code_bits = 4

    @property
    def name(self) -> str:
        return f"{self.kind.upper()}, blocks of {self.block_size}"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        nested = ("nested_table", "nested_scales", "nested_offset") if self.nested_span else ()
        return "words", "scale_bits", *nested

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        nf4.decode(out, self.codes(tensors))

    def tile_decoder(self, tensors: Sequence[Tensor]) -> TileDecoder:
        return nf4.tile_decoder(self.codes(tensors))

    def grid(self, tensors: Sequence[Tensor]) -> Grid:
        stored, codes = self.codes(tensors), unpack(tensors[0], 4, self.in_features).T
        scales = nf4.group_scales(stored).T.repeat_interleave(stored.group_size, dim=1)
        return Levels(codes, stored.table, scales, lambda codes: [pack(codes.T, 4), *tensors[1:]])

    def codes(self, tensors: Sequence[Tensor]) -> nf4.TableCodes:
        scales, *rest = (part if part.dtype == torch.uint8 else part.view(torch.float32) for part in tensors[1:])
        nested = Nested(rest[0], rest[1], rest[2], self.nested_span) if rest else None
        return nf4.TableCodes(tensors[0], self.table, scales, math.gcd(self.in_features, self.block_size), nested)


def nf4_weight(
    kind: str, codes: Tensor, table: Tensor, absmax: Tensor, block_size: int, nested: Nested | None = None
) -> Weight:
    """From unpacked `[out, in]` codes and a checkpoint's other tensors, whose sizes agree and whose reals are float32.

    Where blocks cross rows, each scale is repeated for every piece of its block that all rows can have.
    """
    (N, K), group_size = codes.shape, math.gcd(codes.shape[1], block_size)
    scales = absmax.repeat_interleave(block_size // group_size)[: N * K // group_size].view(N, -1).T
    rest = [part.contiguous() for part in (scales, *(nested[:3] if nested else ()))]
    tensors = [pack(codes.T, 4), *(part if part.dtype == torch.uint8 else part.view(torch.int32) for part in rest)]
    return Weight(Nf4(N, K, kind, block_size, nested.span if nested else 0, tuple(table.tolist())), tensors)


def round_to_nf4(dense: Tensor) -> Weight:
    """Quantize an `[out, in]` weight as bitsandbytes does with double quantization.

    Every device gives the same bytes: each operation is correctly rounded, and the one sum is of integers.
    """
    return nf4_weight("nf4", *round_matrices(dense))


def round_matrices(dense: Tensor) -> tuple[Tensor, Tensor, Tensor, int, Nested]:
    """The arguments of `nf4_weight` for each matrix of `[..., out, in]`. They share the tables."""
    require_finite(dense)
    table, nested_table = (torch.tensor(values, device=dense.device) for values in (_NF4_TABLE, _NESTED_TABLE))
    codes, absmax = _round_blocks(dense.flatten(-2), table, _BLOCK_SIZE)
    offset = absmax.new_tensor(list(map(_mean, absmax.view(-1, absmax.shape[-1])))).view(*absmax.shape[:-1], 1)
    scale_codes, nested_scales = _round_blocks(absmax - offset, nested_table, _NESTED_BLOCK_SIZE)
    nested = Nested(nested_table, nested_scales, offset, _BLOCK_SIZE * _NESTED_BLOCK_SIZE)
    return codes.view(dense.shape), table, scale_codes, _BLOCK_SIZE, nested


def _round_blocks(values: Tensor, table: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Along the last axis: each value's nearest entry in the sorted `table`, and each block's largest magnitude."""
    count = values.shape[-1]
    blocks = F.pad(values.float(), (0, -count % block_size)).unflatten(-1, (-1, block_size))
    absmax = blocks.abs().amax(-1)
    scaled = blocks * absmax.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()[..., None]
    codes = torch.bucketize(scaled, (table[:-1] + table[1:]) * 0.5, out_int32=True)
    return codes.flatten(-2)[..., :count].to(torch.uint8), absmax


def _mean(magnitudes: Tensor) -> float:
    """In fixed point, since a sum of floats depends on the order in which a device adds them."""
    unit = 2.0 ** (math.frexp(magnitudes.max())[1] - 32)
    return int((magnitudes.double() * (1 / unit)).round().long().sum()) * unit / len(magnitudes)
