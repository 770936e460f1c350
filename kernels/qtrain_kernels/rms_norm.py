"""RMSNorm over the last axis, with the residual addition that comes before it.

    residual = x + addend                                 rounded to x's dtype, as it would be if stored first
    normed = (offset + weight) * residual * inv_rms,       inv_rms = 1 / sqrt(mean(residual ** 2) + eps)

`addend` and `weight` may be None. The backward pass adds in the gradient that reaches `residual` from later layers.

Rows are read where they lie, as when x is some heads of a joint qkv matrix, and results are dense in x's memory order.
Only `[M, K]` takes an addend, a residual's gradient or spare columns.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.lora.spare_columns import empty_with_spare_columns
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2, with_dense_rows


def _empty_like(x: Tensor, dtype: torch.dtype, spare_columns: bool) -> Tensor:
    return empty_with_spare_columns(x, len(x), x.shape[1], dtype) if spare_columns else torch.empty_like(x, dtype=dtype)


def _weighted_reference(values: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return values if weight is None else values * (offset + weight.float())


def rms_norm_reference(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    spare_columns: bool = False,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `normed` in `dtype`, `residual` and `inv_rms`."""
    residual = with_dense_rows(x if addend is None else (x.float() + addend).to(x.dtype))
    inv_rms = (residual.float().square().mean(-1) + eps).rsqrt()
    normed = _weighted_reference(residual * inv_rms[..., None], weight, offset)
    return _empty_like(residual, dtype, spare_columns).copy_(normed), residual, inv_rms


def rms_norm_backward_reference(
    grad_normed: Tensor,
    grad_residual: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    inv_rms: Tensor,
    spare_columns: bool = False,
    offset: float = 0.0,
) -> Tensor:
    """Return the gradient of `x`, which is also that of `addend`."""
    unit = residual * inv_rms[..., None]
    grad_unit = _weighted_reference(grad_normed.float(), weight, offset)
    grad = (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) * inv_rms[..., None]
    return _empty_like(residual, residual.dtype, spare_columns).copy_(
        grad if grad_residual is None else grad + grad_residual
    )


@jit
def _row_start(m: Block, dense_stride: Index, axes: Index, TENSOR: tl.constexpr) -> Block:
    """Where the result's row `m` starts in one of the tensors that `_row_axes` was given, counting from 1."""
    if axes is None:
        start = m * dense_stride
    else:
        start, rest = tl.zeros_like(m), m.to(tl.int32)  # which divides far faster
        for axis in tl.static_range(len(axes) - 1):
            start += (rest % axes[axis][0]).to(tl.int64) * axes[axis][TENSOR]
            rest //= axes[axis][0]
        start += rest.to(tl.int64) * axes[len(axes) - 1][TENSOR]
    return start


@jit
def _weighted(values: Block, weight_ptr: Pointer, k: Block, K: Index, OFFSET: tl.constexpr) -> Block:
    if weight_ptr is not None:
        k = tl.broadcast_to(k, values.shape)  # in a layout of its own, it would pull the tile through shared memory
        weight = tl.load(weight_ptr + k, mask=k < K, other=0.0).to(tl.float32)
        if OFFSET != 0:
            weight += OFFSET
        values *= weight
    return values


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
    axes: Index,
    M: Index,
    K: Index,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    inside = (m < M) & (k < K)

    residual = tl.load(x_ptr + (_row_start(m, K, axes, 2) + k), mask=inside, other=0.0).to(tl.float32)
    if addend_ptr is not None:
        residual += tl.load(addend_ptr + (m * K + k), mask=inside, other=0.0).to(tl.float32)
        rounded = residual.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + (m * K + k), rounded, mask=inside)
        residual = rounded.to(tl.float32)

    inv_rms = tl.rsqrt(tl.sum(residual * residual, axis=1, keep_dims=True) / K + eps)
    tl.store(normed_ptr + m * normed_stride + k, _weighted(residual * inv_rms, weight_ptr, k, K, OFFSET), mask=inside)
    tl.store(inv_rms_ptr + _row_start(m, 1, axes, 1), inv_rms, mask=m < M)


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
    axes: Index,
    M: Index,
    K: Index,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    inside = (m < M) & (k < K)

    inv_rms = tl.load(inv_rms_ptr + _row_start(m, 1, axes, 1), mask=m < M, other=0.0)
    residual = tl.load(residual_ptr + (_row_start(m, K, axes, 2) + k), mask=inside, other=0.0)
    grad_normed = tl.load(grad_normed_ptr + (_row_start(m, K, axes, 3) + k), mask=inside, other=0.0)
    unit, grad_unit = (
        residual.to(tl.float32) * inv_rms,
        _weighted(grad_normed.to(tl.float32), weight_ptr, k, K, OFFSET),
    )
    grad = (grad_unit - unit * (tl.sum(grad_unit * unit, axis=1, keep_dims=True) / K)) * inv_rms
    if grad_residual_ptr is not None:
        grad += tl.load(grad_residual_ptr + m * grad_residual_stride + k, mask=inside, other=0.0).to(tl.float32)
    tl.store(grad_ptr + m * grad_stride + k, grad, mask=inside)


def _tiling(M: int, K: int) -> tuple[tuple[int], dict[str, int]]:
    block_k = next_power_of_2(K)
    block_m = max(1, 4096 // block_k)  # per-head norms have short rows: take many at once
    return (ceil_div(M, block_m),), {"BLOCK_M": block_m, "BLOCK_K": block_k, "num_warps": 8 if K <= 8192 else 16}


def _row_axes(result: Tensor, *tensors: Tensor) -> tuple[tuple[int, ...], ...] | None:
    """Each axis of the rows, from the result's innermost outwards, as its size and its stride in each of the tensors.
    None if they are all contiguous."""
    if all(map(Tensor.is_contiguous, tensors)):
        return None
    axes = sorted(zip(result.stride()[:-1], result.shape, *map(Tensor.stride, tensors), strict=False))
    return tuple([axis[1:] for axis in axes if axis[1] > 1])


@dispatch(rms_norm_reference)
def rms_norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    spare_columns: bool = False,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    x = residual = with_dense_rows(x)
    if addend is not None:
        addend, residual = addend.contiguous(), torch.empty_like(x)
    normed, inv_rms = _empty_like(x, dtype, spare_columns), x.new_empty(x.shape[:-1], dtype=torch.float32)
    M, K = inv_rms.numel(), x.shape[-1]
    inputs = (addend, None if weight is None else weight.contiguous())
    outputs = (normed, normed.stride(0) if spare_columns else K, residual, inv_rms)
    grid, tiles = _tiling(M, K)
    launch(_rms_norm_kernel, grid, x, *inputs, *outputs, eps, _row_axes(normed, inv_rms, x), M, K, offset, **tiles)
    return normed, residual, inv_rms


@dispatch(rms_norm_backward_reference)
def rms_norm_backward(
    grad_normed: Tensor,
    grad_residual: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    inv_rms: Tensor,
    spare_columns: bool = False,
    offset: float = 0.0,
) -> Tensor:
    grad_normed, residual = with_dense_rows(grad_normed), with_dense_rows(residual)
    grad, M, K = _empty_like(residual, residual.dtype, spare_columns), inv_rms.numel(), residual.shape[-1]
    incoming = (None, 0) if grad_residual is None else (rows := with_dense_rows(grad_residual), rows.stride(0))
    inputs = (*incoming, residual, None if weight is None else weight.contiguous(), inv_rms)
    outputs = (grad, grad.stride(0) if spare_columns else K)
    axes, (grid, tiles) = _row_axes(grad, inv_rms, residual, grad_normed), _tiling(M, K)
    launch(_rms_norm_backward_kernel, grid, grad_normed, *inputs, *outputs, axes, M, K, offset, **tiles)
    return grad
