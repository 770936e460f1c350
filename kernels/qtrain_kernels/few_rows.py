"""The product of a few rows with a weight of any format, given its tile decoder: `x @ W.T + addend`.

With so few rows the time goes into reading the weight, so each tile is multiplied where it is decoded. The reference
is decoding to `x`'s dtype and then multiplying, and both use the same rounded weight.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.runtime import Block, Index, Pointer, card_of, ceil_div, jit, launch, next_power_of_2, tl, with_dense_rows

MOST_ROWS = 31  # beyond this, decoding first is as fast
_SUMS_AT_ONCE = 512


@jit
def _in_thread_order(rows: Block, RUN: tl.constexpr) -> Block:
    """Tensor cores give each of four threads two inputs in every eight. The sum's order is free, so both operands are
    shuffled to give a thread `RUN` neighbours, whose codes share a word and whose scale is the same."""
    ROWS: tl.constexpr = rows.shape[0]
    INPUTS: tl.constexpr = rows.shape[1]
    runs = tl.reshape(rows, (ROWS, INPUTS // (4 * RUN), 4, RUN // 2, 2))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), (ROWS, INPUTS))


@jit
def _few_rows_kernel(
    x_ptr: Pointer,
    parts_ptr: Pointer,
    tensors: Pointer,
    M: Index,
    K: tl.constexpr,
    N: tl.constexpr,
    DECODE_TILE: tl.constexpr,
    OPTIONS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    DIRECT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_n, part = tl.program_id(0) * BLOCK_N, tl.program_id(1)
    m = tl.program_id(2).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    # The weight is the left operand, which tensor cores take straight from registers.
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(part, tl.cdiv(K, BLOCK_K), tl.num_programs(1), num_stages=STAGES):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        if DIRECT:
            j = tl.arange(0, BLOCK_K)[None, :]
            k = step * BLOCK_K + tl.max_contiguous(tl.multiple_of(j // (4 * RUN) * (4 * RUN) + j // 2 % 4 * RUN + j % (4 * RUN) // 8 * 2 + j % 2, (1, 2)), (1, 2))
        x = tl.load(x_ptr + m * K + k, mask=(m < M) & (k < K), other=0.0)
        if not DIRECT:
            x = _in_thread_order(x, RUN)
        tile = tl.trans(DECODE_TILE(tensors, step * BLOCK_K, first_n, K, N, OPTIONS, BLOCK_K, BLOCK_N).to(x.dtype))
        sums = tl.dot(_in_thread_order(tile, RUN), tl.trans(x), sums, input_precision="ieee")
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    tl.store(parts_ptr + (part * M + m) * N + n, tl.trans(sums), mask=(m < M) & (n < N))


@jit
def _add_parts_kernel(
    out_ptr: Pointer,
    out_stride: Index,
    parts_ptr: Pointer,
    addend_ptr: Pointer,
    addend_stride: Index,
    N: Index,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if PDL:
        tl.extra.cuda.gdc_wait()
    for part in tl.static_range(PARTS):
        total += tl.load(parts_ptr + (part * tl.num_programs(0) + m) * N + n, mask=n < N, other=0.0)
    if addend_ptr is not None:
        total += tl.load(addend_ptr + m * addend_stride + n, mask=n < N, other=0.0).to(tl.float32)
    tl.store(out_ptr + m * out_stride + n, total, mask=n < N)


class Tiling(NamedTuple):
    block_k: int = 128
    block_n: int = 64
    run: int = 32
    stages: int = 3
    num_warps: int = 4
    programs_per_processor: int = 6
    maxnreg: int | None = None
    direct: bool = False
    pdl: bool = False
    add: bool = True


def multiply_few_rows(
    x: Tensor, decoder: TileDecoder, N: int, addend: Tensor | None = None, out: Tensor | None = None, tiling: Tiling | None = None
) -> Tensor:
    tiling = tiling or (Tiling(32, run=2, stages=1) if x.dtype == torch.float32 else Tiling())
    (M, K), out = x.shape, x.new_empty(len(x), N) if out is None else out
    block_m = min(32, max(16, next_power_of_2(M)))
    tiles, steps, row_blocks = ceil_div(N, tiling.block_n), ceil_div(K, tiling.block_k), ceil_div(M, block_m)
    # The inputs are shared out until every processor is busy. Adding the parts afterwards keeps the order fixed.
    wanted = ceil_div(tiling.programs_per_processor * card_of(x.device).processors, tiles * max(1, row_blocks))
    parts = x.new_empty(ceil_div(steps, ceil_div(steps, wanted)), M, N, dtype=torch.float32)
    launch(
        _few_rows_kernel,
        (tiles, len(parts), row_blocks),
        x.contiguous(),
        parts,
        decoder.tensors,
        M,
        K,
        N,
        DECODE_TILE=decoder.function,
        OPTIONS=decoder.options,
        BLOCK_M=block_m,
        BLOCK_K=tiling.block_k,
        BLOCK_N=tiling.block_n,
        RUN=tiling.run,
        STAGES=tiling.stages,
        DIRECT=tiling.direct,
        PDL=tiling.pdl,
        num_warps=tiling.num_warps,
        maxnreg=tiling.maxnreg,
    )
    addend = None if addend is None else with_dense_rows(addend).expand(M, N)
    arguments = (out.stride(0), parts, addend, 0 if addend is None else addend.stride(0), N)
    if tiling.add:
        launch(_add_parts_kernel, (M, ceil_div(N, _SUMS_AT_ONCE)), out, *arguments, PARTS=len(parts), BLOCK=_SUMS_AT_ONCE, PDL=tiling.pdl, launch_pdl=tiling.pdl)
    return out
