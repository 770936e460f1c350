"""The grouped matmul that sums over each expert's rows, as the gradients of LoRA's factors do.

    out[e] = scale * thin[rows of e].T @ wide[rows of e]       thin [rows, R];  wide [rows, N];  out float32 [E, R, N]

With `gathers`, `wide` has a row for each token instead. An expert with no rows gets zeros.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.experts.routing import Routing
from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2

_BLOCK_M, _BLOCK_N, _STAGES = 64, 128, 3


def grouped_outer_reference(thin: Tensor, wide: Tensor, routing: Routing, gathers: bool, scale: float = 1.0) -> Tensor:
    out = thin.new_zeros(routing.experts, thin.shape[1], wide.shape[1], dtype=torch.float32)
    for expert, rows in routing.spans():
        torch.mm(thin[rows].float().T, wide[routing.tokens[rows] if gathers else rows].float(), out=out[expert])
    return out.mul_(scale)


@jit
def _grouped_outer_kernel(
    out_ptr: Pointer,
    thin_ptr: Pointer,
    wide_ptr: Pointer,
    tokens_ptr: Pointer,
    bounds_ptr: Pointer,
    scale: Index,
    R: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    n, r = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    expert = tl.program_id(2)
    end, sums = tl.load(bounds_ptr + expert + 1), tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for first in range(tl.load(bounds_ptr + expert), end, BLOCK_M):
        m = (first + tl.arange(0, BLOCK_M)).to(tl.int64)
        source = m if tokens_ptr is None else tl.load(tokens_ptr + m, mask=m < end, other=0).to(tl.int64)
        wide = tl.load(
            wide_ptr + source[None, :] * N + n[:, None], mask=(m < end)[None, :] & (n < N)[:, None], other=0.0
        )
        thin = tl.load(thin_ptr + m[:, None] * R + r[None, :], mask=(m < end)[:, None] & (r < R)[None, :], other=0.0)
        sums = tl.dot(wide, thin, sums, input_precision="ieee")
    offsets = (expert.to(tl.int64) * R + r[None, :]) * N + n[:, None]
    tl.store(out_ptr + offsets, scale * sums, mask=(n < N)[:, None] & (r < R)[None, :])


@dispatch(grouped_outer_reference)
def grouped_outer(thin: Tensor, wide: Tensor, routing: Routing, gathers: bool, scale: float = 1.0) -> Tensor:
    R, N = thin.shape[1], wide.shape[1]
    out, block_r = thin.new_empty(routing.experts, R, N, dtype=torch.float32), min(64, max(16, next_power_of_2(R)))
    tensors = thin.contiguous(), wide.contiguous(), routing.tokens if gathers else None, routing.bounds
    grid, block_m = (ceil_div(N, _BLOCK_N), ceil_div(R, block_r), routing.experts), 2 * _BLOCK_M // thin.itemsize
    launch(
        _grouped_outer_kernel, grid, out, *tensors, float(scale), R, N, block_m, _BLOCK_N, block_r, num_stages=_STAGES
    )
    return out
