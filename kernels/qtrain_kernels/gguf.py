"""GGUF's block types in one form. A file's blocks are unaligned and each type scatters its bits in its own way, so a
weight holds the same bits as planes: int32 `[words, N]`, each with one field packed along the inputs (`bit_packing`).

    low, high     a code's lower and upper bits, for each input
    d, m          float16's bits, for each block
    scales, mins  for each group, of which a block has several

    W[n, k] = d * (scale - scale_zero) * value + m * min,    value = code - zero,  or  IQ4_VALUES[code]

A type may lack any plane but `low` and `d`. Then `high` and `m` count as 0, and the group's two factors as 1.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.bit_packing import unpack
from qtrain_kernels.decode import TileDecoder, decode_tiles
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, tl
from qtrain_kernels.tiles import UNIT, fields_at, groups_of_tile, load_codes, look_up_codes, spread

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Layout(NamedTuple):
    block_size: int
    group_size: int
    low_bits: int
    high_bits: int = 0
    zero: int = 0
    scale_bits: int = 0
    scale_zero: int = 0
    has_mins: bool = False
    uses_table: bool = False

    @property
    def planes(self) -> dict[str, tuple[int, int]]:
        """The bits of each plane's field, and the inputs that share one."""
        every = {
            "low": (self.low_bits, 1),
            "high": (self.high_bits, 1),
            "d": (16, self.block_size),
            "m": (16 * self.has_mins, self.block_size),
            "scales": (self.scale_bits, self.group_size),
            "mins": (self.scale_bits * self.has_mins, self.group_size),
        }
        return {name: plane for name, plane in every.items() if plane[0]}


class Planes(NamedTuple):
    layout: Layout
    words: dict[str, Tensor]


@functools.cache
@torch.inference_mode(False)  # it outlives the call
def _table(device: torch.device) -> Tensor:
    return torch.tensor(IQ4_VALUES, dtype=torch.float32, device=device)


def decode_reference(out: Tensor, weight: Planes) -> None:
    """Fill `out`, `[K, N]`, with the transposed weight."""
    (K, N), layout = out.shape, weight.layout
    fields = {}  # each as `[block, group, input, N]`, with 1 along an axis over which it is the same
    for name, (bits, shared) in layout.planes.items():
        sizes = [max(1, size // shared) for size in (layout.block_size, layout.group_size)]
        unpacked = unpack(weight.words[name], bits, K // shared).view(-1, sizes[0] // sizes[1], sizes[1], N)
        fields[name] = unpacked.short().view(torch.float16).float() if bits == 16 else unpacked

    codes = fields["low"].add_(fields["high"], alpha=2**layout.low_bits) if layout.high_bits else fields["low"]
    if layout.uses_table:
        values = _table(out.device).index_select(0, codes.flatten()).view(codes.shape)
    else:
        values = codes.sub_(layout.zero).float()
    values.mul_(fields["d"] * (fields.get("scales", 1) - layout.scale_zero))
    if layout.has_mins:
        values.add_(fields["m"] * fields.get("mins", 1))
    out.copy_(values.view(K, N))


@jit
def _float16_at(words_ptr: Pointer, index: Block, n: Block, N: Index) -> Block:
    return fields_at(words_ptr, index, n, N, 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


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
    SCALE_BITS: tl.constexpr = OPTIONS[5]
    SCALE_ZERO: tl.constexpr = OPTIONS[6]
    HAS_MINS: tl.constexpr = OPTIONS[7]
    USES_TABLE: tl.constexpr = OPTIONS[8]
    low_ptr, high_ptr, d_ptr, m_ptr, scales_ptr, mins_ptr, table_ptr = tensors
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    group = groups_of_tile(first_k, K, GROUP_SIZE, BLOCK_K)
    block = groups_of_tile(first_k, K, BLOCK_SIZE, BLOCK_K)  # as `group`, or else one for all the tile

    step = _float16_at(d_ptr, block, n, N)
    if SCALE_BITS:
        step *= fields_at(scales_ptr, group, n, N, SCALE_BITS) - SCALE_ZERO
    if USES_TABLE:
        values = look_up_codes(table_ptr, low_ptr, first_k, n, K, N, BLOCK_K) * spread(step, BLOCK_K)
    else:
        codes = load_codes(low_ptr, first_k, n, K, N, LOW_BITS, BLOCK_K) - ZERO * UNIT
        if HIGH_BITS:
            codes += load_codes(high_ptr, first_k, n, K, N, HIGH_BITS, BLOCK_K) * (1 << LOW_BITS)
        values = codes * spread(step * (1 / UNIT), BLOCK_K)

    if HAS_MINS:
        least = _float16_at(m_ptr, block, n, N)
        if SCALE_BITS:
            least *= fields_at(mins_ptr, group, n, N, SCALE_BITS)
        values += spread(least, BLOCK_K)
    return values


def tile_decoder(weight: Planes) -> TileDecoder:
    low = weight.words["low"]  # also stands in for the planes that are never read
    planes = (weight.words.get(name, low) for name in ("low", "high", "d", "m", "scales", "mins"))
    tensors = (*planes, _table(low.device))
    return TileDecoder(_decode_tile, tensors, tuple(weight.layout), block_k=32, block_n=128, num_warps=4)


def decode_triton(out: Tensor, weight: Planes) -> None:
    decode_tiles(out, tile_decoder(weight))


decode = dispatch(decode_reference, decode_triton)
