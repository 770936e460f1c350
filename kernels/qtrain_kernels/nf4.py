"""4-bit codes into a table, with a scale for each group of inputs: bitsandbytes' NF4 and FP4.

    words    int32 [ceil(K / 8), N]        the codes, packed along the inputs (see `bit_packing`)
    table    16 numbers
    scales   float32 [K / group_size, N]   or uint8, if the scales are themselves quantized

    W[n, k] = table[code[k, n]] * scale,   s = scales[k // group_size, n]
    scale   = s,   or   nested.table[s] * nested.scales[(n * K + k) // nested.span] + nested.offset

All are contiguous, and `group_size` divides both `K` and `nested.span`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.bit_packing import unpack
from qtrain_kernels.decode import TileDecoder, decode_by, tiling_for_groups
from qtrain_kernels.runtime import Block, Index, Pointer, jit, tl
from qtrain_kernels.tables import Table, as_assembly, as_tensor, look_up_codes
from qtrain_kernels.tiles import groups_of_tile, spread


class Nested(NamedTuple):
    table: Tensor  # float32 [256]
    scales: Tensor  # float32 [ceil(N * K / span)]
    offset: Tensor  # float32 [1]
    span: int


class TableCodes(NamedTuple):
    words: Tensor
    values: Table
    scales: Tensor
    group_size: int
    nested: Nested | None

    @property
    def table(self) -> Tensor:
        return as_tensor(self.values, self.words.device)


def group_scales(weight: TableCodes) -> Tensor:
    """float32 `[K / group_size, N]`."""
    if (nested := weight.nested) is None:
        return weight.scales
    groups, N = weight.scales.shape
    flat = torch.arange(N * groups, device=weight.scales.device).view(N, groups).T * weight.group_size
    return nested.table[weight.scales.int()] * nested.scales[flat // nested.span] + nested.offset


def decode_reference(out: Tensor, weight: TableCodes) -> None:
    """Fill `out`, `[K, N]`, with the transposed weight."""
    values = weight.table.index_select(0, unpack(weight.words, 4, len(out)).flatten())
    out.copy_(values.view(-1, weight.group_size, out.shape[1]).mul_(group_scales(weight)[:, None]).flatten(0, 1))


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
    GROUP_SIZE: tl.constexpr = OPTIONS[0]
    SPAN: tl.constexpr = OPTIONS[1]  # 0: the scales are float32
    ASSEMBLY: tl.constexpr = OPTIONS[2]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    group = groups_of_tile(first_k, K, GROUP_SIZE, BLOCK_K)

    scale = tl.load(tensors[2] + group.to(tl.int64) * N + n, mask=n < N, other=0)
    if SPAN:
        run = (n.to(tl.int64) * K + group * GROUP_SIZE) // SPAN
        scale = tl.load(tensors[3] + scale.to(tl.int32)) * tl.load(tensors[4] + run, mask=n < N, other=0.0)
        scale += tl.load(tensors[5] + 0 * n, mask=n < N, other=0.0)  # not as a scalar: see `tiles`
    return look_up_codes(tensors[1], ASSEMBLY, tensors[0], first_k, n, K, N, BLOCK_K) * spread(scale, BLOCK_K)


def tile_decoder(weight: TableCodes) -> TileDecoder:
    nested, span = (weight.nested[:3], weight.nested.span) if weight.nested else ((), 0)
    tensors = (weight.words, weight.table, weight.scales, *nested)
    options = (weight.group_size, span, as_assembly(weight.values))
    few_rows = tiling_for_groups(weight.group_size)
    return TileDecoder(_decode_tile, tensors, options, block_k=64, block_n=64, num_warps=4, few_rows=few_rows)


decode = decode_by(decode_reference, tile_decoder)
