"""E4M3 values with a scale for each block of the matrix. The last block in either direction may be short.

    codes    uint8 [N, K]   a sign, four bits of exponent and three of mantissa; never NaN
    scales   float32 [ceil(N / block_rows), ceil(K / block_columns)]

    W[n, k] = value(codes[n, k]) * scales[n // block_rows, k // block_columns]

Both are contiguous.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder, aligned_if_alone, decode_by, tiling_for_groups
from qtrain_kernels.runtime import Block, Index, Pointer, jit, tl
from qtrain_kernels.tiles import e4m3_over_256, groups_of_tile, spread


class Fp8Blocks(NamedTuple):
    codes: Tensor
    scales: Tensor
    block_rows: int
    block_columns: int


def scale_of_each(weight: Fp8Blocks) -> Tensor:
    n, k = (torch.arange(size, device=weight.codes.device) for size in weight.codes.shape)
    return weight.scales[:, k // weight.block_columns][n // weight.block_rows]


def decode_reference(out: Tensor, weight: Fp8Blocks) -> None:
    """Fill `out`, `[K, N]`, with the transposed weight."""
    out.copy_(scale_of_each(weight).mul_(weight.codes.view(torch.float8_e4m3fn).float()).T)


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
    BLOCK_ROWS: tl.constexpr = OPTIONS[0]
    BLOCK_COLUMNS: tl.constexpr = OPTIONS[1]
    k = first_k + tl.arange(0, BLOCK_K)[:, None]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    block = n // BLOCK_ROWS * tl.cdiv(K, BLOCK_COLUMNS) + groups_of_tile(first_k, K, BLOCK_COLUMNS, BLOCK_K)
    scale = tl.load(tensors[1] + block, mask=n < N, other=0.0)

    codes = tl.load(tensors[0] + n.to(tl.int64) * K + k, mask=(k < K) & (n < N), other=0)
    return e4m3_over_256(codes) * spread(scale * 256, BLOCK_K)


def tile_decoder(weight: Fp8Blocks) -> TileDecoder:
    tensors = (weight.codes.view(torch.int8), weight.scales)
    columns = aligned_if_alone(weight.block_columns, weight.scales.shape[-1])
    options, few_rows = (weight.block_rows, columns), tiling_for_groups(columns)
    return TileDecoder(_decode_tile, tensors, options, block_k=128, block_n=128, num_warps=8, few_rows=few_rows)


decode = decode_by(decode_reference, tile_decoder)
