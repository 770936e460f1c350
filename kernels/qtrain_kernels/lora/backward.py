"""Both of an adapter's matmuls with its output's gradient, which is then read once and not twice.

    grad_shrunk = grad @ B        grad_B = grad.T @ shrunk

`grad` is `[M, N]`, `B` is `[N, R]` and `shrunk` is `[M, R]`. Each program sums a block of `grad` along both axes, and
the parts are added afterwards, in a fixed order.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qtrain_kernels.runtime import Index, Pointer, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, with_dense_rows

HIGHEST_RANK = 16  # the parts grow with the rank, and would soon be as large as a second read
_STRETCH = 1024


def lora_backward_reference(grad: Tensor, shrunk: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """Both in float32."""
    return grad.float() @ B.float(), grad.float().T @ shrunk.float()


@jit
def _lora_backward_kernel(
    grad_ptr: Pointer,
    shrunk_ptr: Pointer,
    B_ptr: Pointer,
    grad_shrunk_parts_ptr: Pointer,
    grad_B_parts_ptr: Pointer,
    grad_stride: Index,
    shrunk_stride: Index,
    B_stride: Index,
    M: Index,
    N: Index,
    R: Index,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STRETCH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column, stretch = tl.program_id(0).to(tl.int64), tl.program_id(1)
    n, r = column * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_R)[None, :]
    B = tl.load(B_ptr + n[:, None] * B_stride + r, mask=(n[:, None] < N) & (r < R), other=0.0)

    grad_B = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for first_m in tl.range(stretch * STRETCH, tl.minimum((stretch + 1) * STRETCH, M), BLOCK_M, num_stages=STAGES):
        m = (first_m + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        grad = tl.load(grad_ptr + m * grad_stride + n[None, :], mask=(m < M) & (n[None, :] < N), other=0.0)
        shrunk = tl.load(shrunk_ptr + m * shrunk_stride + r, mask=(m < M) & (r < R), other=0.0)
        grad_shrunk = tl.dot(grad, B, input_precision="ieee")
        tl.store(grad_shrunk_parts_ptr + (column * M + m) * R + r, grad_shrunk, mask=(m < M) & (r < R))
        grad_B = tl.dot(tl.trans(grad), shrunk, grad_B, input_precision="ieee")
    tl.store(
        grad_B_parts_ptr + (stretch.to(tl.int64) * N + n[:, None]) * R + r, grad_B, mask=(n[:, None] < N) & (r < R)
    )


def _tiling(B: Tensor) -> dict[str, Any]:
    if B.dtype == torch.float32 or gpu_info(B.device).capability < (8, 0):  # with no tensor cores, so in registers
        return {"BLOCK_M": 16, "BLOCK_N": 64, "STAGES": 3, "num_warps": 8}
    if gpu_info(B.device).is_hopper:  # which has the shared memory for this
        return {"BLOCK_M": 64, "BLOCK_N": 512, "STAGES": 3, "num_warps": 8}
    return {"BLOCK_M": 64, "BLOCK_N": 256, "STAGES": 2, "num_warps": 4}


@dispatch(lora_backward_reference)
def lora_backward(grad: Tensor, shrunk: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    assert B.shape[1] <= HIGHEST_RANK
    inputs = [with_dense_rows(x) for x in (grad, shrunk, B)]
    M, (N, R), tiling = len(grad), B.shape, _tiling(B)
    grid = ceil_div(N, tiling["BLOCK_N"]), ceil_div(M, _STRETCH)
    parts = [B.new_empty(count, rows, R, dtype=torch.float32) for count, rows in zip(grid, (M, N), strict=True)]
    sizes = (*(x.stride(0) for x in inputs), M, N, R)
    launch(_lora_backward_kernel, grid, *inputs, *parts, *sizes, BLOCK_R=HIGHEST_RANK, STRETCH=_STRETCH, **tiling)
    return parts[0].sum(0), parts[1].sum(0)
