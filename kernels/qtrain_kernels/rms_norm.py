"""RMSNorm over the last axis of `[M, K]`, with the residual addition that comes before it.

    stream = x + branch                        rounded to x's dtype, as it would be if stored first
    normed = weight * stream * inv_rms,        inv_rms = 1 / sqrt(mean(stream ** 2) + eps)

`branch` may be None. The backward pass adds in the gradient that reaches `stream` along the residual path.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.lora.spare_columns import empty_with_margin
from qtrain_kernels.runtime import Index, Pointer, ceil_div, dispatch, jit, launch, next_power_of_2, tl, with_dense_rows


def _empty_like(x: Tensor, dtype: torch.dtype, margin: bool) -> Tensor:
    return empty_with_margin(x, len(x), x.shape[1], dtype) if margin else x.new_empty(x.shape, dtype=dtype)


def rms_norm_reference(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, margin: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `normed` in `dtype`, `stream` and `inv_rms`."""
    stream = x if branch is None else (x.float() + branch).to(x.dtype)
    inv_rms = (stream.float().square().mean(-1) + eps).rsqrt()
    return _empty_like(x, dtype, margin).copy_(stream * inv_rms[:, None] * weight), stream, inv_rms


def rms_norm_backward_reference(
    grad_normed: Tensor,
    grad_stream: Tensor | None,
    stream: Tensor,
    weight: Tensor,
    inv_rms: Tensor,
    margin: bool = False,
) -> Tensor:
    """Return the gradient of `x`, which is also that of `branch`."""
    unit = stream * inv_rms[:, None]
    grad_unit = grad_normed.float() * weight
    grad = (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) * inv_rms[:, None]
    return _empty_like(stream, stream.dtype, margin).copy_(grad if grad_stream is None else grad + grad_stream)


@jit
def _rms_norm_kernel(
    x_ptr: Pointer,
    branch_ptr: Pointer,
    weight_ptr: Pointer,
    normed_ptr: Pointer,
    normed_stride: Index,
    stream_ptr: Pointer,
    inv_rms_ptr: Pointer,
    eps: float,
    M: Index,
    K: Index,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    offset, inside = m * K + k, (m < M) & (k < K)

    stream = tl.load(x_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    if branch_ptr is not None:
        stream += tl.load(branch_ptr + offset, mask=inside, other=0.0).to(tl.float32)
        rounded = stream.to(stream_ptr.dtype.element_ty)
        tl.store(stream_ptr + offset, rounded, mask=inside)
        stream = rounded.to(tl.float32)

    inv_rms = tl.rsqrt(tl.sum(stream * stream, axis=1, keep_dims=True) / K + eps)
    weight = tl.load(weight_ptr + k, mask=k < K, other=0.0).to(tl.float32)
    tl.store(normed_ptr + m * normed_stride + k, stream * inv_rms * weight, mask=inside)
    tl.store(inv_rms_ptr + m, inv_rms, mask=m < M)


@jit
def _rms_norm_backward_kernel(
    grad_normed_ptr: Pointer,
    grad_stream_ptr: Pointer,
    grad_stream_stride: Index,
    stream_ptr: Pointer,
    weight_ptr: Pointer,
    inv_rms_ptr: Pointer,
    grad_ptr: Pointer,
    grad_stride: Index,
    M: Index,
    K: Index,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    offset, inside = m * K + k, (m < M) & (k < K)

    inv_rms = tl.load(inv_rms_ptr + m, mask=m < M, other=0.0)
    weight = tl.load(weight_ptr + k, mask=k < K, other=0.0).to(tl.float32)
    unit = tl.load(stream_ptr + offset, mask=inside, other=0.0).to(tl.float32) * inv_rms
    grad_unit = tl.load(grad_normed_ptr + offset, mask=inside, other=0.0).to(tl.float32) * weight
    grad = (grad_unit - unit * (tl.sum(grad_unit * unit, axis=1, keep_dims=True) / K)) * inv_rms
    if grad_stream_ptr is not None:
        grad += tl.load(grad_stream_ptr + m * grad_stream_stride + k, mask=inside, other=0.0).to(tl.float32)
    tl.store(grad_ptr + m * grad_stride + k, grad, mask=inside)


def _tiling(M: int, K: int) -> tuple[tuple[int], dict[str, int]]:
    block_k = next_power_of_2(K)
    block_m = max(1, 4096 // block_k)  # per-head norms have short rows: take many at once
    return (ceil_div(M, block_m),), {"BLOCK_M": block_m, "BLOCK_K": block_k, "num_warps": 8 if K <= 8192 else 16}


def rms_norm_triton(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, margin: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    x = stream = x.contiguous()
    if branch is not None:
        branch, stream = branch.contiguous(), torch.empty_like(x)
    normed, inv_rms = _empty_like(x, dtype, margin), x.new_empty(len(x), dtype=torch.float32)
    outputs = (normed, normed.stride(0), stream, inv_rms)
    grid, tiles = _tiling(*x.shape)
    launch(_rms_norm_kernel, grid, x, branch, weight.contiguous(), *outputs, eps, *x.shape, **tiles)
    return normed, stream, inv_rms


def rms_norm_backward_triton(
    grad_normed: Tensor,
    grad_stream: Tensor | None,
    stream: Tensor,
    weight: Tensor,
    inv_rms: Tensor,
    margin: bool = False,
) -> Tensor:
    residual = (None, 0) if grad_stream is None else (rows := with_dense_rows(grad_stream), rows.stride(0))
    inputs = (*residual, stream.contiguous(), weight.contiguous(), inv_rms.contiguous())
    grad = _empty_like(stream, stream.dtype, margin)
    grid, tiles = _tiling(*stream.shape)
    launch(
        _rms_norm_backward_kernel, grid, grad_normed.contiguous(), *inputs, grad, grad.stride(0), *stream.shape, **tiles
    )
    return grad


rms_norm = dispatch(rms_norm_reference, rms_norm_triton)
rms_norm_backward = dispatch(rms_norm_backward_reference, rms_norm_backward_triton)
