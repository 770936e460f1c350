"""The matmul of a few rows with a weight of any format, given its tile decoder: `x @ W.T + addend`.

With so few rows the time goes into reading the weight, so each tile is multiplied where it is decoded. The reference
is decoding to `x`'s dtype and then multiplying, and both use the same rounded weight.

The inputs are shared out among programs until every processor is busy, and a second kernel adds their parts, in a
fixed order. On Hopper each kernel is launched while the one before it drains, which spares a tenth of the time.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.decode import THROUGH_MEMORY, TileDecoder, input_of
from qtrain_kernels.runtime import IS_INTERPRETED, Index, Pointer, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, with_dense_rows
from qtrain_kernels.tiles import in_thread_order

MOST_ROWS = 31
_BLOCK_N = 64  # the rows of one tensor-core instruction
_PROGRAMS_PER_PROCESSOR = 6
_MOST_PARTS = 32  # their sum is unrolled, and hundreds take minutes to compile
_BLOCK = 512  # of the small kernels on either side


@jit
def _reorder_kernel(
    out_ptr: Pointer, x_ptr: Pointer, order_ptr: Pointer, K: Index, BLOCK: tl.constexpr, IS_EARLY: tl.constexpr
) -> None:
    if IS_EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row, k = tl.program_id(0).to(tl.int64) * K, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + row + k, tl.load(x_ptr + row + input_of(order_ptr, k, K), mask=k < K), mask=k < K)


@jit
def _few_rows_kernel(
    x_ptr: Pointer,
    x_stride: Index,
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
    STEPS: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    IS_EARLY: tl.constexpr,
) -> None:
    if IS_EARLY:
        tl.extra.cuda.gdc_wait()
    first_n, part = tl.program_id(0) * BLOCK_N, tl.program_id(1)
    m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    rows_ptr = x_ptr + m.to(tl.int64) * x_stride

    # The weight is the left operand, which tensor cores take straight from registers.
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(part * STEPS, tl.minimum((part + 1) * STEPS, tl.cdiv(K, BLOCK_K)), num_stages=STAGES):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        x = in_thread_order(tl.load(rows_ptr + k, mask=(m < M) & (k < K), other=0.0), RUN)
        tile = tl.trans(DECODE_TILE(tensors, step * BLOCK_K, first_n, K, N, OPTIONS, BLOCK_K, BLOCK_N).to(x.dtype))
        sums = tl.dot(in_thread_order(tile, RUN), tl.trans(x), sums, input_precision="ieee")

    if IS_EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    tl.store(parts_ptr + (part * M + m).to(tl.int64) * N + n, tl.trans(sums), mask=(m < M) & (n < N))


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
    IS_EARLY: tl.constexpr,
) -> None:
    if IS_EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    m, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts_ptr + (part * tl.num_programs(0) + m) * N + n, mask=n < N, other=0.0)
    if addend_ptr is not None:
        total += tl.load(addend_ptr + m * addend_stride + n, mask=n < N, other=0.0).to(tl.float32)
    tl.store(out_ptr + m * out_stride + n, total, mask=n < N)


def few_rows_matmul(
    x: Tensor, decoder: TileDecoder, N: int, addend: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`addend` is a row or a matrix, and may be `out`, whose rows are dense."""
    (M, K), gpu = x.shape, gpu_info(x.device)
    out = x.new_empty(M, N) if out is None else out
    tiling = decoder.few_rows if gpu.is_hopper and x.dtype != torch.float32 else THROUGH_MEMORY
    early = dict.fromkeys(("IS_EARLY", "launch_pdl"), gpu.is_hopper and not IS_INTERPRETED)

    x = with_dense_rows(x)
    if decoder.order is not None:
        given, x = x.contiguous(), x.new_empty(M, K)
        launch(_reorder_kernel, (M, ceil_div(K, _BLOCK)), x, given, decoder.order, K, BLOCK=_BLOCK, **early)

    block_m = 16 if M <= 16 else 32 if M <= 32 else 64
    tiles, row_blocks, all_steps = ceil_div(N, _BLOCK_N), ceil_div(M, block_m), ceil_div(K, tiling.block_k)
    wanted = ceil_div(_PROGRAMS_PER_PROCESSOR * gpu.processors, tiles * max(1, row_blocks))
    steps = ceil_div(all_steps, min(wanted, _MOST_PARTS))
    parts = x.new_empty(ceil_div(all_steps, steps), M, N, dtype=torch.float32)
    launch(
        _few_rows_kernel,
        (tiles, len(parts), row_blocks),
        x,
        x.stride(0),
        parts,
        decoder.tensors,
        M,
        K,
        N,
        DECODE_TILE=decoder.function,
        OPTIONS=decoder.options,
        BLOCK_M=block_m,
        BLOCK_K=tiling.block_k,
        BLOCK_N=_BLOCK_N,
        STEPS=steps,
        RUN=0 if gpu.has_tensor_memory else tiling.run,
        STAGES=tiling.stages,
        maxnreg=tiling.registers if block_m == 16 else None,
        **early,
    )

    addend = None if addend is None else with_dense_rows(addend).expand(M, N)
    arguments = (out.stride(0), parts, addend, 0 if addend is None else addend.stride(0), N)
    grid = M, ceil_div(N, _BLOCK)
    launch(_add_parts_kernel, grid, out, *arguments, PARTS=len(parts), BLOCK=_BLOCK, **early)
    return out
