"""The matmul that sums over the rows of a quantized matrix, as the gradients of LoRA's factors do.

    out = thin.T @ X          thin [M, R];   X [M, K], the matrix that the codes stand for;   out float32 [R, K]

The rows' scales differ, so they go into `thin` and the codes are multiplied in 16 bits. The rotation is undone on the
small result.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.quantize import Rotated, rotate_reference
from qtrain_kernels.runtime import Index, Pointer, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK_M, _BLOCK_R = 128, 32


def outer(thin: Tensor, x: Rotated, width: int) -> Tensor:
    out = rotate_reference(outer_of_codes(thin, x))[:, :width]
    if x.outliers is not None and x.scheme.channels is not None:
        out.index_add_(1, x.scheme.channels, dense_outer(thin, x.outliers))
    return out


def dense_outer(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` in float32. Only cuBLAS gives that without rounding it first, and only from Ampere on."""
    if left.is_cuda and gpu_info(left.device).capability >= (8, 0):
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return (left.T @ right).float()


def outer_of_codes_reference(thin: Tensor, x: Rotated) -> Tensor:
    with torch.autocast(thin.device.type, enabled=False):
        return (thin * x.scales[:, None]).T @ x.codes.float()


@jit
def _outer_kernel(
    thin_ptr: Pointer,
    pairs_ptr: Pointer,
    scales_ptr: Pointer,
    parts_ptr: Pointer,
    M: Index,
    K: Index,
    R: Index,
    steps: Index,
    IS_FLOAT32: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """Codes are read two at a time: shared memory can transpose 16-bit values as it hands them over, but not bytes."""
    pair = tl.program_id(0) * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    part = tl.program_id(2)
    # Never float16, in which a gradient times a scale would underflow.
    DTYPE: tl.constexpr = tl.float32 if IS_FLOAT32 else tl.bfloat16
    CODE: tl.constexpr = pairs_ptr.dtype.element_ty
    pairs_ptr = pairs_ptr.to(tl.pointer_type(tl.int16))
    width = tl.multiple_of(K // 2, 32)

    even = tl.zeros((BLOCK_K // 2, BLOCK_R), tl.float32)
    odd = tl.zeros((BLOCK_K // 2, BLOCK_R), tl.float32)
    for step in range(steps):
        m = (part * steps + step).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        thin = tl.load(thin_ptr + m[:, None] * R + r, mask=(m[:, None] < M) & (r < R), other=0.0).to(tl.float32)
        thin = (thin * tl.load(scales_ptr + m, mask=m < M, other=0.0)[:, None]).to(DTYPE)
        pairs = tl.load(
            pairs_ptr + m[None, :] * width + pair[:, None], mask=(m[None, :] < M) & (pair[:, None] < width), other=0
        )
        even = tl.dot(pairs.to(tl.int8).to(CODE, bitcast=True).to(DTYPE), thin, even, input_precision="ieee")
        odd = tl.dot((pairs >> 8).to(tl.int8).to(CODE, bitcast=True).to(DTYPE), thin, odd, input_precision="ieee")
    parts_ptr += (part * R + r) * K + 2 * pair[:, None]
    tl.store(parts_ptr, even, mask=(r < R) & (pair[:, None] < width))
    tl.store(parts_ptr + 1, odd, mask=(r < R) & (pair[:, None] < width))


@dispatch(outer_of_codes_reference)
def outer_of_codes(thin: Tensor, x: Rotated) -> Tensor:
    (M, K), R = x.codes.shape, thin.shape[1]
    is_float32 = thin.dtype == torch.float32
    block_k = 64 if is_float32 else 256
    tiles = (ceil_div(K, block_k), ceil_div(R, _BLOCK_R))
    # The rows are shared out until every processor is busy. Summing the parts afterwards keeps the order fixed.
    wanted = 2 * gpu_info(thin.device).processors // (tiles[0] * tiles[1])
    parts = thin.new_empty(max(1, min(wanted, M // 256)), R, K, dtype=torch.float32)
    launch(
        _outer_kernel,
        (*tiles, len(parts)),
        thin.contiguous(),
        x.codes,
        x.scales,
        parts,
        M,
        K,
        R,
        ceil_div(M, len(parts) * _BLOCK_M),
        IS_FLOAT32=is_float32,
        BLOCK_M=_BLOCK_M,
        BLOCK_K=block_k,
        BLOCK_R=_BLOCK_R,
        num_warps=8,
        num_stages=3,
    )
    return parts.sum(0)
