"""QuIP#'s codes. Each stands for 8 consecutive values of one row: the lanes of a vector.

    main       int16 [N, K / 8]   an E8P12 code
    residual         [N, K / 8]   none at 2 bits; at 3 a uint8 index into E81B; at 4 another int16 E8P12 code

    Q[n, 8c : 8c + 8] = scale * (E8P12[main[n, c]] + residual_scale * table[residual[n, c]])

An E8P12 code's high byte picks a row of magnitudes. If its low byte has an even number of set bits, every lane gets
1/4 added; if not, 1/4 is subtracted and bit 0 is flipped. Bit `SIGN_BITS[i]` then negates lane `i`. Lane 7 is negated
once more where the magnitudes' sum is odd, which puts the signed vector in the E8 lattice.

Both tensors are contiguous.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.decode import IN_REGISTERS, TileDecoder, decode_tiles
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, tl
from qtrain_kernels.tiles import UNIT, expand, real_field

SIGN_BITS = (7, 5, 6, 4, 3, 1, 2, 0)  # QuIP-for-all's numbering
CLOSED_ROWS = 227  # so many rows of magnitudes hold every permutation of each other
LARGEST_VALUE = 2.75

# Twice the magnitudes of the other 29 rows. No rule gives their choice or their order.
_LISTED_ROWS = """
    31113333 13113333 11313333 11133333 33313311 33313131 33311331 33313113 33311313 33311133
    33133311 33133131 33131331 33133113 33131313 33131133 31333311 31333131 31331331 31333113
    31331313 13331133 13333311 13333131 13331331 13333113 13331313 11331333 33113331
"""


class Codes(NamedTuple):
    main: Tensor
    residual: Tensor | None = None
    residual_scale: float = 0.0
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.main), self.main.shape[1] * 8

    @property
    def bits(self) -> int:
        return 2 if self.residual is None else 2 + self.residual.element_size()


class Tables(NamedTuple):
    magnitudes: Tensor  # float32 [256, 8]
    is_odd: Tensor  # int32 [256]: the parity of each row's sum
    sign_bits: Tensor  # int32 [8]
    e8p12: Tensor  # float32 [65536, 8]
    e81b: Tensor  # float32 [256, 8]
    # For kernels, int32 [256] with a nibble of `2 * value + 8` for each lane.
    packed_magnitudes: Tensor  # lane 7 has its extra sign
    packed_e81b: Tensor


@functools.cache
@torch.inference_mode(False)  # they outlive the call
def tables(device: torch.device) -> Tables:
    closed = [row for row in itertools.product((1, 3, 5), repeat=8) if sum(digit**2 for digit in row) <= 40]
    magnitudes = torch.tensor([*closed, *(tuple(map(int, row)) for row in _LISTED_ROWS.split())]) / 2
    is_odd, sign_bits = magnitudes.sum(1).int() % 2, torch.tensor(SIGN_BITS, dtype=torch.int32)
    signed = magnitudes.clone()
    signed[:, 7] *= 1 - 2 * is_odd

    low_bytes = torch.arange(256)[:, None]
    parity = (low_bytes >> torch.arange(8)).sum(1, keepdim=True) % 2
    signs = 1 - 2 * ((low_bytes ^ parity) >> sign_bits & 1)
    e8p12, e81b = (signed[:, None] * signs + (0.25 - parity / 2)).flatten(0, 1), _e81b()
    packed = [((2 * rows + 8).long() << torch.arange(0, 32, 4)).sum(1).int() for rows in (signed, e81b)]
    return Tables(*(table.to(device) for table in (magnitudes, is_odd, sign_bits, e8p12, e81b, *packed)))


def _e81b() -> Tensor:
    """E8's origin and its 240 shortest vectors, and 15 longer ones to fill the byte."""
    whole = [row for row in itertools.product((-1, 0, 1), repeat=8) if row.count(0) in (6, 8)]
    halves = [row for row in itertools.product((-0.5, 0.5), repeat=8) if row.count(-0.5) % 2 == 0]
    return torch.cat([torch.tensor([*whole, *halves]), 2 * torch.eye(8), -2 * torch.eye(8)[:7]])


def look_up(codes: Tensor) -> Tensor:
    """The float32 vectors, along a new last axis. The codes' dtype says which table they are of."""
    known = tables(codes.device)
    return F.embedding(codes.int() & 0xFFFF, known.e81b if codes.dtype == torch.uint8 else known.e8p12)


def decode_reference(out: Tensor, codes: Codes) -> None:
    """Fill `out`, `[K, N]`, with the transposed matrix. For an integer dtype, halves round up."""
    values = look_up(codes.main)
    if codes.residual is not None:
        values.add_(look_up(codes.residual), alpha=codes.residual_scale)
    values = values.flatten(1).mul_(codes.scale)
    out.copy_((values if out.is_floating_point() else values.add_(0.5).floor_()).T)


@jit
def _lane(nibbles: Block, LANE: tl.constexpr, COUNT: tl.constexpr) -> Block:
    return real_field(nibbles, 4 * LANE, 4) * (0.5 / UNIT) - 4


@jit
def _signed_lane(vector: Block, LANE: tl.constexpr, COUNT: tl.constexpr) -> Block:
    magnitudes, signs, shift = vector
    sign = signs << (31 - (0x02134657 >> 4 * LANE & 7)) & -(2**31)  # SIGN_BITS
    return (_lane(magnitudes, LANE, COUNT).to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True) + shift


@jit
def _e8p12_vectors(table_ptr: Pointer, codes: Block) -> Block:
    """Worked out from 1 KiB: gathering from the whole table would read a cache sector for every code."""
    parity = 0x6996 >> ((codes ^ (codes >> 4)) & 15) & 1
    vector = (tl.load(table_ptr + (codes >> 8 & 255)), codes ^ parity, tl.where(parity == 0, 0.25, -0.25))
    return expand(vector, _signed_lane, 8)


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
    BITS: tl.constexpr = OPTIONS[0]
    RESIDUAL_SCALE: tl.constexpr = OPTIONS[1]
    SCALE: tl.constexpr = OPTIONS[2]
    TO_INTEGERS: tl.constexpr = OPTIONS[3]
    vector = first_k // 8 + tl.arange(0, BLOCK_K // 8)[:, None]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    offset, inside = n.to(tl.int64) * (K // 8) + vector, (vector < K // 8) & (n < N)

    values = _e8p12_vectors(tensors[1], tl.load(tensors[0] + offset, mask=inside, other=0).to(tl.int32))
    if BITS > 2:
        residual = tl.load(tensors[2] + offset, mask=inside, other=0).to(tl.int32)
        if BITS == 3:
            values += expand(tl.load(tensors[3] + residual), _lane, 8) * RESIDUAL_SCALE
        else:
            values += _e8p12_vectors(tensors[1], residual) * RESIDUAL_SCALE
    values *= SCALE
    if TO_INTEGERS:
        values = tl.floor(values + 0.5)
    return values


def tile_decoder(codes: Codes, to_integers: bool = False) -> TileDecoder:
    known = tables(codes.main.device)
    tensors: tuple[Tensor, ...] = (codes.main, known.packed_magnitudes)
    if codes.residual is not None:
        tensors = (*tensors, codes.residual, known.packed_e81b)
    options = (codes.bits, codes.residual_scale, codes.scale, to_integers)
    few_rows = IN_REGISTERS._replace(stages=1, registers=None)  # the table's loads wait for the codes' in any case
    return TileDecoder(_decode_tile, tensors, options, block_k=128, block_n=64, num_warps=4, few_rows=few_rows)


@dispatch(decode_reference)
def decode(out: Tensor, codes: Codes) -> None:
    decode_tiles(out, tile_decoder(codes, to_integers=not out.is_floating_point()))
