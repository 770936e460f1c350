"""RMSNorm over the last axis of `[M, K]`, with the residual addition that comes before it.

    residual = x + addend                      rounded to x's dtype, as it would be if stored first
    normed = weight * residual * inv_rms,       inv_rms = 1 / sqrt(mean(residual ** 2) + eps)

`addend` may be None. The backward pass adds in the gradient that reaches `residual` from later layers.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.lora.spare_columns import empty_with_spare_columns
from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2, with_dense_rows


def _empty_like(x: Tensor, dtype: torch.dtype, spare_columns: bool) -> Tensor:
    return (
        empty_with_spare_columns(x, len(x), x.shape[1], dtype) if spare_columns else x.new_empty(x.shape, dtype=dtype)
    )


def rms_norm_reference(
    x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, spare_columns: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `normed` in `dtype`, `residual` and `inv_rms`."""
    residual = x if addend is None else (x.float() + addend).to(x.dtype)
    inv_rms = (residual.float().square().mean(-1) + eps).rsqrt()
    return _empty_like(x, dtype, spare_columns).copy_(residual * inv_rms[:, None] * weight), residual, inv_rms


def rms_norm_backward_reference(
    grad_normed: Tensor,
    grad_residual: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    inv_rms: Tensor,
    spare_columns: bool = False,
) -> Tensor:
    """Return the gradient of `x`, which is also that of `addend`."""
    unit = residual * inv_rms[:, None]
    grad_unit = grad_normed.float() * weight
    grad = (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) * inv_rms[:, None]
    return _empty_like(residual, residual.dtype, spare_columns).copy_(
        grad if grad_residual is None else grad + grad_residual
    )


@jit
def _rms_norm_kernel(
    x_ptr: Pointer,
    addend_ptr: Pointer,
    weight_ptr: Pointer,
    normed_ptr: Pointer,
    normed_stride: Index,
    residual_ptr: Pointer,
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

    residual = tl.load(x_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    if addend_ptr is not None:
        residual += tl.load(addend_ptr + offset, mask=inside, other=0.0).to(tl.float32)
        rounded = residual.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + offset, rounded, mask=inside)
        residual = rounded.to(tl.float32)

    inv_rms = tl.rsqrt(tl.sum(residual * residual, axis=1, keep_dims=True) / K + eps)
    weight = tl.load(weight_ptr + k, mask=k < K, other=0.0).to(tl.float32)
    tl.store(normed_ptr + m * normed_stride + k, residual * inv_rms * weight, mask=inside)
    tl.store(inv_rms_ptr + m, inv_rms, mask=m < M)


@jit
def _rms_norm_backward_kernel(
    grad_normed_ptr: Pointer,
    grad_residual_ptr: Pointer,
    grad_residual_stride: Index,
    residual_ptr: Pointer,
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
    unit = tl.load(residual_ptr + offset, mask=inside, other=0.0).to(tl.float32) * inv_rms
    grad_unit = tl.load(grad_normed_ptr + offset, mask=inside, other=0.0).to(tl.float32) * weight
    grad = (grad_unit - unit * (tl.sum(grad_unit * unit, axis=1, keep_dims=True) / K)) * inv_rms
    if grad_residual_ptr is not None:
        grad += tl.load(grad_residual_ptr + m * grad_residual_stride + k, mask=inside, other=0.0).to(tl.float32)
    tl.store(grad_ptr + m * grad_stride + k, grad, mask=inside)


def _tiling(M: int, K: int) -> tuple[tuple[int], dict[str, int]]:
    block_k = next_power_of_2(K)
    block_m = max(1, 4096 // block_k)  # per-head norms have short rows: take many at once
    return (ceil_div(M, block_m),), {"BLOCK_M": block_m, "BLOCK_K": block_k, "num_warps": 8 if K <= 8192 else 16}


@dispatch(rms_norm_reference)
def rms_norm(
    x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, spare_columns: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    x = residual = x.contiguous()
    if addend is not None:
        addend, residual = addend.contiguous(), torch.empty_like(x)
    normed, inv_rms = _empty_like(x, dtype, spare_columns), x.new_empty(len(x), dtype=torch.float32)
    outputs = (normed, normed.stride(0), residual, inv_rms)
    grid, tiles = _tiling(*x.shape)
    launch(_rms_norm_kernel, grid, x, addend, weight.contiguous(), *outputs, eps, *x.shape, **tiles)
    return normed, residual, inv_rms


@dispatch(rms_norm_backward_reference)
def rms_norm_backward(
    grad_normed: Tensor,
    grad_residual: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    inv_rms: Tensor,
    spare_columns: bool = False,
) -> Tensor:
    incoming = (None, 0) if grad_residual is None else (rows := with_dense_rows(grad_residual), rows.stride(0))
    inputs = (*incoming, residual.contiguous(), weight.contiguous(), inv_rms.contiguous())
    grad = _empty_like(residual, residual.dtype, spare_columns)
    grid, tiles = _tiling(*residual.shape)
    launch(
        _rms_norm_backward_kernel,
        grid,
        grad_normed.contiguous(),
        *inputs,
        grad,
        grad.stride(0),
        *residual.shape,
        **tiles,
    )
    return grad
