"""GGUF's block types in one form. A file's blocks are unaligned and each type scatters its bits in its own way, so a
weight holds its fields apart, as contiguous planes with a column for each output:

    low, high   int32 [K * bits / 32, N]            a code's lower and upper bits (see `bit_packing`)
    d, m        float16 [K / block_size, N]
    scales      int8 or int16 [K / group_size, N]   a scale; or a min above a scale, of `min_bits` each

    W[n, k] = d * scale * value + m * min,    value = code - zero,  or  IQ4_VALUES[code]

A type may lack any plane but `low` and `d`. Then `high` and `m` count as 0, and `scale` and `min` as 1.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.bit_packing import unpack
from qtrain_kernels.decode import TileDecoder, decode_by
from qtrain_kernels.runtime import Block, Index, Pointer, jit, tl
from qtrain_kernels.tables import as_assembly, as_tensor, look_up_codes
from qtrain_kernels.tiles import UNIT, groups_of_tile, load_codes, spread

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_PLANES = ("low", "high", "d", "m", "scales")


class Layout(NamedTuple):
    block_size: int
    group_size: int
    low_bits: int
    high_bits: int = 0
    zero: int = 0
    has_mins: bool = False
    min_bits: int = 0
    uses_table: bool = False

    @property
    def planes(self) -> tuple[str, ...]:
        is_held = (True, self.high_bits, True, self.has_mins, self.group_size < self.block_size)
        return tuple(itertools.compress(_PLANES, is_held))

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.int16 if self.min_bits > 4 else torch.int8


class Planes(NamedTuple):
    layout: Layout
    tensors: dict[str, Tensor]


def codes_of(weight: Planes, K: int) -> Tensor:
    layout, planes = weight
    codes = unpack(planes["low"], layout.low_bits, K)
    if layout.high_bits:
        codes.add_(unpack(planes["high"], layout.high_bits, K), alpha=2**layout.low_bits)
    return codes


def decode_reference(out: Tensor, weight: Planes) -> None:
    """Fill `out`, `[K, N]`, with the transposed weight."""
    (K, N), (layout, planes), codes = out.shape, weight, codes_of(weight, len(out))
    values = (
        as_tensor(IQ4_VALUES, out.device).index_select(0, codes.flatten())
        if layout.uses_table
        else codes.sub_(layout.zero).float()
    )

    def of_each_group(per_block: Tensor, per_group: Tensor | None) -> Tensor:
        factors = per_block.float().repeat_interleave(layout.block_size // layout.group_size, dim=0)
        return (factors if per_group is None else factors * per_group)[:, None]

    scales, mins = planes.get("scales"), None
    if bits := layout.min_bits:
        scales, mins = (planes["scales"] >> shift & (1 << bits) - 1 for shift in (0, bits))
    values = values.view(-1, layout.group_size, N).mul_(of_each_group(planes["d"], scales))
    if layout.has_mins:
        values.add_(of_each_group(planes["m"], mins))
    out.copy_(values.view(K, N))


@jit
def _decode_tile(
    tensors: Pointer,
    first_k: Index,
    first_n: Index,
    K: Index,
    N: Index,
    OPTIONS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Block:
    BLOCK_SIZE: tl.constexpr = OPTIONS[0]
    GROUP_SIZE: tl.constexpr = OPTIONS[1]
    LOW_BITS: tl.constexpr = OPTIONS[2]
    HIGH_BITS: tl.constexpr = OPTIONS[3]
    ZERO: tl.constexpr = OPTIONS[4]
    HAS_MINS: tl.constexpr = OPTIONS[5]
    MIN_BITS: tl.constexpr = OPTIONS[6]
    USES_TABLE: tl.constexpr = OPTIONS[7]
    ASSEMBLY: tl.constexpr = OPTIONS[8]
    low_ptr, high_ptr, d_ptr, m_ptr, scales_ptr, table_ptr = tensors
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    group = groups_of_tile(first_k, K, GROUP_SIZE, BLOCK_K, IS_NARROW=True).to(tl.int64) * N + n
    block = groups_of_tile(first_k, K, BLOCK_SIZE, BLOCK_K, IS_NARROW=True).to(tl.int64) * N + n  # as many, or one

    step = tl.load(d_ptr + block, mask=n < N, other=0.0).to(tl.float32)
    if GROUP_SIZE < BLOCK_SIZE:
        scale = tl.load(scales_ptr + group, mask=n < N, other=0).to(tl.int32)
        step *= scale & (1 << MIN_BITS) - 1 if MIN_BITS else scale
    if USES_TABLE:
        values = look_up_codes(table_ptr, ASSEMBLY, low_ptr, first_k, n, K, N, BLOCK_K) * spread(step, BLOCK_K)
    else:
        LOW_UNIT: tl.constexpr = UNIT / 2**LOW_BITS  # so that the high bits come in their place
        codes = load_codes(low_ptr, first_k, n, K, N, LOW_BITS, BLOCK_K, HALVINGS=LOW_BITS) - ZERO * LOW_UNIT
        if HIGH_BITS:
            codes += load_codes(high_ptr, first_k, n, K, N, HIGH_BITS, BLOCK_K)
        values = codes * spread(step * (1 / LOW_UNIT), BLOCK_K)

    if HAS_MINS:
        least = tl.load(m_ptr + block, mask=n < N, other=0.0).to(tl.float32)
        if MIN_BITS:
            least *= scale >> MIN_BITS & (1 << MIN_BITS) - 1
        values += spread(least, BLOCK_K)
    return values


def tile_decoder(weight: Planes) -> TileDecoder:
    low = weight.tensors["low"]  # also stands in for the planes that are never read
    tensors = (*(weight.tensors.get(name, low) for name in _PLANES), as_tensor(IQ4_VALUES, low.device))
    options = (*weight.layout, as_assembly(IQ4_VALUES))
    one_bit = weight.layout.high_bits == 1
    return TileDecoder(_decode_tile, tensors, options, block_k=32, block_n=128, num_warps=4, has_one_bit_fields=one_bit)


decode = decode_by(decode_reference, tile_decoder)
