"""The product of a few rows with a weight of any format, given its tile decoder: `x @ W.T`, `[M, K]` to `[M, N]`.

With so few rows the time goes into reading the weight, so each tile is multiplied where it is decoded. The reference
is decoding to `x`'s dtype and then multiplying, and both use the same rounded weight.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.runtime import Index, Pointer, card_of, ceil_div, jit, launch, tl

MOST_ROWS = 31
_BLOCK_N = 64


@jit
def _few_rows_kernel(
    x_ptr: Pointer,
    parts_ptr: Pointer,
    tensors: Pointer,
    M: Index,
    K: Index,
    N: Index,
    DECODE_TILE: tl.constexpr,
    OPTIONS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    first_n, part = tl.program_id(0) * BLOCK_N, tl.program_id(1)
    m = tl.arange(0, BLOCK_M)[None, :]
    # The weight is the left operand, which tensor cores take straight from registers.
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(part, tl.cdiv(K, BLOCK_K), tl.num_programs(1)):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(x_ptr + m * K + k, mask=(m < M) & (k < K), other=0.0)
        tile = DECODE_TILE(tensors, step * BLOCK_K, first_n, K, N, OPTIONS, BLOCK_K, BLOCK_N)
        sums = tl.dot(tl.trans(tile.to(x.dtype)), x, sums, input_precision="ieee")
    n = first_n + tl.arange(0, BLOCK_N)[:, None]
    tl.store(parts_ptr + (part * M + m) * N + n, sums, mask=(m < M) & (n < N))


def multiply_few_rows(x: Tensor, decoder: TileDecoder, N: int) -> Tensor:
    (M, K), tiles = x.shape, ceil_div(N, _BLOCK_N)
    assert M <= MOST_ROWS
    block_k = 32 if x.dtype == torch.float32 else 128
    # The inputs are shared out until every processor is busy. Summing the parts afterwards keeps the order fixed.
    wanted = ceil_div(4 * card_of(x.device).processors, tiles)
    parts = x.new_empty(min(wanted, ceil_div(K, block_k)), M, N, dtype=torch.float32)
    launch(
        _few_rows_kernel,
        (tiles, len(parts) if M else 0),
        x.contiguous(),
        parts,
        decoder.tensors,
        M,
        K,
        N,
        DECODE_TILE=decoder.function,
        OPTIONS=decoder.options,
        BLOCK_M=16 if M <= 16 else 32,
        BLOCK_K=block_k,
        BLOCK_N=_BLOCK_N,
    )
    return parts.sum(0).to(x.dtype)
