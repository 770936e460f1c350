"""The matmul that sums over the rows of a quantized matrix, as the gradients of LoRA's factors do.

    out = thin.T @ X          thin [M, R];   X [M, K], the matrix that the codes stand for;   out float32 [R, K]

The rows' scales differ, so they go into `thin` and the codes are multiplied in 16 bits. The rotation is undone on the
small result.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.quantize import ORDER, OUTLIERS, Rotated, hadamard, rotate_reference, run_columns
from qtrain_kernels.runtime import Index, Pointer, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK_M, _BLOCK_R = 128, 32


def dense_outer(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` in float32. Only cuBLAS gives that without rounding it first, and only from Ampere on."""
    if left.is_cuda and gpu_info(left.device).capability >= (8, 0):
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return (left.T @ right).float()


def outer_reference(thin: Tensor, x: Rotated, width: int) -> Tensor:
    with torch.autocast(thin.device.type, enabled=False):
        out = rotate_reference((thin * x.scales[:, None]).T @ x.codes.float())[:, :width]
        if x.outliers is not None and x.scheme.channels is not None:
            out.index_add_(1, x.scheme.channels, thin.float().T @ x.outliers.float())
    return out


@jit
def _outer_kernel(
    thin_ptr: Pointer,
    pairs_ptr: Pointer,
    scales_ptr: Pointer,
    outliers_ptr: Pointer,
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
    """A part is `[R, K + 16]`: the sums over some rows of the codes, and then of the outliers."""
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    part = tl.program_id(2)
    if tl.program_id(0) * BLOCK_K < K:
        # Codes are read in pairs: shared memory can transpose 16-bit values as it hands them over, but not bytes.
        pair = tl.program_id(0) * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[:, None]
        # Never float16, in which a gradient times a scale would underflow.
        DTYPE: tl.constexpr = tl.float32 if IS_FLOAT32 else tl.bfloat16
        CODE: tl.constexpr = pairs_ptr.dtype.element_ty
        words_ptr, width = pairs_ptr.to(tl.pointer_type(tl.int16)), tl.multiple_of(K // 2, 32)

        even = tl.zeros((BLOCK_K // 2, BLOCK_R), tl.float32)
        odd = tl.zeros((BLOCK_K // 2, BLOCK_R), tl.float32)
        for step in range(steps):
            m = (part * steps + step).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
            thin = tl.load(thin_ptr + m[:, None] * R + r, mask=(m[:, None] < M) & (r < R), other=0.0).to(tl.float32)
            thin = (thin * tl.load(scales_ptr + m, mask=m < M, other=0.0)[:, None]).to(DTYPE)
            pairs = tl.load(words_ptr + m[None, :] * width + pair, mask=(m[None, :] < M) & (pair < width), other=0)
            even = tl.dot(pairs.to(tl.int8).to(CODE, bitcast=True).to(DTYPE), thin, even, input_precision="ieee")
            odd = tl.dot((pairs >> 8).to(tl.int8).to(CODE, bitcast=True).to(DTYPE), thin, odd, input_precision="ieee")
        even_ptr = parts_ptr + (part * R + r) * (K + 16) + 2 * pair
        tl.store(even_ptr, even, mask=(r < R) & (pair < width))
        tl.store(even_ptr + 1, odd, mask=(r < R) & (pair < width))
    elif outliers_ptr is not None:
        slot, sums = tl.arange(0, 16)[:, None], tl.zeros((16, BLOCK_R), tl.float32)
        for step in range(steps):
            m = (part * steps + step).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
            factor = tl.load(thin_ptr + m[:, None] * R + r, mask=(m[:, None] < M) & (r < R), other=0.0)
            outliers = tl.load(outliers_ptr + m[None, :] * 16 + slot, mask=m[None, :] < M, other=0.0)
            sums = tl.dot(outliers, factor, sums, input_precision="ieee")
        tl.store(parts_ptr + (part * R + r) * (K + 16) + K + slot, sums, mask=r < R)


@jit
def _sum_parts_kernel(
    out_ptr: Pointer,
    parts_ptr: Pointer,
    channels_ptr: Pointer,
    hadamard_ptr: Pointer,
    count: Index,
    K: Index,
    R: Index,
    width: Index,
) -> None:
    """Also undoes the rotation, and puts the outliers' sums in their columns."""
    r, k = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None], tl.program_id(0) * 64 + tl.arange(0, 64)[None, :]
    slot = tl.arange(0, 16)
    rotated, outliers = tl.zeros((16, 64), tl.float32), tl.zeros((16, 16), tl.float32)
    for part in tl.range(count, loop_unroll_factor=4):
        row_ptr = parts_ptr + (part * R + r) * (K + 16)
        rotated += tl.load(row_ptr + k, mask=r < R, other=0.0)
        if channels_ptr is not None:
            outliers += tl.load(row_ptr + K + slot[None, :], mask=r < R, other=0.0)
    out = tl.dot(rotated, tl.load(hadamard_ptr + run_columns(0, 64)), input_precision="ieee")
    if channels_ptr is not None:
        out = tl.dot(outliers, (tl.load(channels_ptr + slot)[:, None] == k).to(tl.float32), out, input_precision="ieee")
    tl.store(out_ptr + r * width + k, out, mask=(r < R) & (k < width))


@dispatch(outer_reference)
def outer(thin: Tensor, x: Rotated, width: int) -> Tensor:
    (M, K), R, device = x.codes.shape, thin.shape[1], thin.device
    is_float32 = thin.dtype == torch.float32
    block_k = 64 if is_float32 else 256
    tiles = ceil_div(K, block_k) + (x.outliers is not None), ceil_div(R, _BLOCK_R)
    # The rows are shared out until every processor is busy. Summing the parts afterwards keeps the order fixed.
    count = max(1, min(2 * gpu_info(device).processors // (tiles[0] * tiles[1]), M // 256))
    parts, out = (thin.new_empty(shape, dtype=torch.float32) for shape in [(count, R, K + OUTLIERS), (R, width)])
    tensors = thin.contiguous(), x.codes, x.scales, x.outliers, parts
    blocks = {"BLOCK_M": _BLOCK_M, "BLOCK_K": block_k, "BLOCK_R": _BLOCK_R, "num_warps": 8, "num_stages": 3}
    launch(_outer_kernel, (*tiles, count), *tensors, M, K, R, ceil_div(M, count * _BLOCK_M), is_float32, **blocks)
    constants = x.scheme.channels, hadamard(device, torch.float32)
    launch(_sum_parts_kernel, (K // ORDER, ceil_div(R, 16)), out, parts, *constants, count, K, R, width)
    return out
