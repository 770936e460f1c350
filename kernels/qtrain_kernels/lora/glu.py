"""The GLU together with the adapter that reads its result, which spares three passes over the widest activation.

    forward     product = glu(gate_up)                    shrunk = product @ A.T
    backward    grad_product = grad + grad_shrunk @ A     grad_A = grad_shrunk.T @ product

`A` is `[R, K]`. Each program sums a stretch of the long axis, and the parts are added afterwards, in a fixed order.
The kernels' wide results have spare columns, since a projection's matmul reads them next.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qtrain_kernels.glu import factors_at, glu_backward_reference, glu_reference, product_at
from qtrain_kernels.lora.spare_columns import empty_with_spare_columns
from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2

HIGHEST_RANK = 64
_BLOCK_K, _STRETCH = 64, 512


def glu_and_shrink_reference(gate_up: Tensor, A: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    product = glu_reference(gate_up, activation)
    return product, product @ A.T


def glu_and_shrink_backward_reference(
    grad: Tensor, grad_shrunk: Tensor, gate_up: Tensor, A: Tensor, activation: str, in_place: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and in float32 that of `A`. The first may be made `in_place`."""
    grad_product = grad.float().addmm(grad_shrunk.float(), A.float())
    grad_gate_up, product = glu_backward_reference(grad_product, gate_up, activation)
    return grad_gate_up, grad_shrunk.float().T @ product.to(gate_up.dtype).float()


@jit
def _glu_and_shrink_kernel(
    gate_up_ptr: Pointer,
    A_ptr: Pointer,
    product_ptr: Pointer,
    parts_ptr: Pointer,
    out_stride: Index,
    M: Index,
    K: Index,
    R: Index,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STRETCH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    m, part = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.program_id(1)
    r = tl.arange(0, BLOCK_R)[None, :]

    shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for first_k in tl.range(part * STRETCH, tl.minimum((part + 1) * STRETCH, K), BLOCK_K, num_stages=STAGES):
        k = first_k + tl.arange(0, BLOCK_K)
        inside = (m < M) & (k[None, :] < K)
        product = product_at(gate_up_ptr, m, k[None, :], K, inside, ACTIVATION).to(product_ptr.dtype.element_ty)
        tl.store(product_ptr + m * out_stride + k[None, :], product, mask=inside)
        A = tl.load(A_ptr + r * K + k[:, None], mask=(r < R) & (k[:, None] < K), other=0.0)
        shrunk = tl.dot(product, A, shrunk, input_precision="ieee")
    tl.store(parts_ptr + (part * M + m) * R + r, shrunk, mask=(m < M) & (r < R))


@jit
def _glu_and_shrink_backward_kernel(
    grad_ptr: Pointer,
    grad_shrunk_ptr: Pointer,
    gate_up_ptr: Pointer,
    A_ptr: Pointer,
    grad_gate_up_ptr: Pointer,
    parts_ptr: Pointer,
    out_stride: Index,
    M: Index,
    K: Index,
    R: Index,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STRETCH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    k, part = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :], tl.program_id(1)
    r = tl.arange(0, BLOCK_R)
    A = tl.load(A_ptr + r[:, None] * K + k, mask=(r[:, None] < R) & (k < K), other=0.0)

    grad_A = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
    for first_m in tl.range(part * STRETCH, tl.minimum((part + 1) * STRETCH, M), BLOCK_M, num_stages=STAGES):
        m = (first_m + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        inside = (m < M) & (k < K)
        grad_shrunk = tl.load(grad_shrunk_ptr + m * R + r[None, :], mask=(m < M) & (r[None, :] < R), other=0.0)
        grad = tl.load(grad_ptr + m * K + k, mask=inside, other=0.0).to(tl.float32)
        grad = tl.dot(grad_shrunk, A, grad, input_precision="ieee")

        up, activated, slope = factors_at(
            gate_up_ptr + 2 * m * K + k, gate_up_ptr + (2 * m + 1) * K + k, inside, ACTIVATION
        )
        tl.store(grad_gate_up_ptr + m * out_stride + k, grad * up * slope, mask=inside)
        tl.store(grad_gate_up_ptr + m * out_stride + K + k, grad * activated, mask=inside)
        grad_A = tl.dot(tl.trans(grad_shrunk), (activated * up).to(A.dtype), grad_A, input_precision="ieee")
    tl.store(parts_ptr + (part.to(tl.int64) * R + r[:, None]) * K + k, grad_A, mask=(r[:, None] < R) & (k < K))


def _tiling(A: Tensor) -> dict[str, Any]:
    block_m = 16 if A.dtype == torch.float32 else 64  # float32 matmuls run without tensor cores, in registers
    block_r = max(16, next_power_of_2(len(A)))
    return {"BLOCK_M": block_m, "BLOCK_K": _BLOCK_K, "BLOCK_R": block_r, "STRETCH": _STRETCH, "STAGES": 3}


@dispatch(glu_and_shrink_reference)
def glu_and_shrink(gate_up: Tensor, A: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    M, (R, K), tiling = len(gate_up), A.shape, _tiling(A)
    product, parts = empty_with_spare_columns(A, M, K), A.new_empty(ceil_div(K, _STRETCH), M, R, dtype=torch.float32)
    arguments = (gate_up.contiguous(), A.contiguous(), product, parts, product.stride(0), M, K, R, activation)
    launch(_glu_and_shrink_kernel, (ceil_div(M, tiling["BLOCK_M"]), len(parts)), *arguments, **tiling)
    return product, parts.sum(0).to(A.dtype)


@dispatch(glu_and_shrink_backward_reference)
def glu_and_shrink_backward(
    grad: Tensor, grad_shrunk: Tensor, gate_up: Tensor, A: Tensor, activation: str, in_place: bool = False
) -> tuple[Tensor, Tensor]:
    M, (R, K), tiling = len(gate_up), A.shape, _tiling(A)
    out = gate_up if in_place and gate_up.is_contiguous() else empty_with_spare_columns(A, M, 2 * K)
    parts = A.new_empty(ceil_div(M, _STRETCH), R, K, dtype=torch.float32)
    tensors = (*(tensor.contiguous() for tensor in (grad, grad_shrunk, gate_up, A)), out, parts)
    grid = ceil_div(K, _BLOCK_K), len(parts)
    launch(_glu_and_shrink_backward_kernel, grid, *tensors, out.stride(0), M, K, R, activation, **tiling)
    return out, parts.sum(0)
