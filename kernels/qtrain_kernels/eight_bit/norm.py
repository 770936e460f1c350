"""`rms_norm`, with its result quantized to 8 bits and never stored in 16."""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.quantize import (
    WIDEST_TILE,
    Rotated,
    Scheme,
    hadamard,
    peak_bits,
    quantize,
    quantize_reference,
    rotate,
    row_tiling,
    run_columns,
    scale_of,
    store_codes,
    without_outliers,
)
from qtrain_kernels.rms_norm import rms_norm, rms_norm_reference
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl


def norm_and_quantize_reference(
    x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, scheme: Scheme
) -> tuple[Rotated, Tensor, Tensor]:
    """Return the quantized `normed`, `residual` and `inv_rms`."""
    normed, residual, inv_rms = rms_norm_reference(x, addend, weight, eps, dtype)
    return quantize_reference(normed, scheme), residual, inv_rms


@jit
def _read_residual(x_ptr: Pointer, addend_ptr: Pointer, m: Index, k: Block, K: Index) -> Block:
    residual = tl.load(x_ptr + m * K + k, mask=k < K, other=0.0)
    if addend_ptr is not None:
        addend = tl.load(addend_ptr + m * K + k, mask=k < K, other=0.0)
        residual = (residual.to(tl.float32) + addend.to(tl.float32)).to(residual.dtype)
    return residual.to(tl.float32)


@jit
def _norm_and_quantize_kernel(
    x_ptr: Pointer,
    addend_ptr: Pointer,
    weight_ptr: Pointer,
    residual_ptr: Pointer,
    inv_rms_ptr: Pointer,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    outliers_ptr: Pointer,
    channels_ptr: Pointer,
    is_outlier_ptr: Pointer,
    hadamard_ptr: Pointer,
    eps: float,
    K: Index,
    RUNS: tl.constexpr,
) -> None:
    m, k, padded = tl.program_id(0).to(tl.int64), run_columns(0, RUNS), tl.cdiv(K, 64) * 64
    residual = _read_residual(x_ptr, addend_ptr, m, k, K)
    if addend_ptr is not None:
        tl.store(residual_ptr + m * K + k, residual, mask=k < K)
    inv_rms = tl.rsqrt(tl.sum(residual * residual) / K + eps)
    tl.store(inv_rms_ptr + m, inv_rms)

    normed = residual * inv_rms * tl.load(weight_ptr + k, mask=k < K, other=0.0).to(tl.float32)
    rotated = rotate(without_outliers(normed, is_outlier_ptr, k, K), hadamard_ptr)
    scale = scale_of(peak_bits(rotated), codes_ptr)
    tl.store(scales_ptr + m, scale)
    store_codes(codes_ptr + m * padded + k, rotated, scale, k < padded)

    if outliers_ptr is not None:
        slot = tl.arange(0, 16)
        channels = tl.load(channels_ptr + slot)
        outliers = (
            _read_residual(x_ptr, addend_ptr, m, channels, K) * inv_rms * tl.load(weight_ptr + channels).to(tl.float32)
        )
        tl.store(outliers_ptr + m * 16 + slot, outliers)


@dispatch(norm_and_quantize_reference)
def norm_and_quantize(
    x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, scheme: Scheme
) -> tuple[Rotated, Tensor, Tensor]:
    M, K = x.shape
    if K > WIDEST_TILE:
        normed, residual, inv_rms = rms_norm(x, addend, weight, eps, dtype)
        return quantize(normed, scheme), residual, inv_rms

    x = residual = x.contiguous()
    if addend is not None:
        addend, residual = addend.contiguous(), torch.empty_like(x)
    out, inv_rms = Rotated.empty(x, K, scheme, dtype), x.new_empty(M, dtype=torch.float32)
    tensors = (addend, weight.contiguous(), residual, inv_rms, *out.pointers())
    launch(_norm_and_quantize_kernel, (M,), x, *tensors, hadamard(x.device, dtype), eps, K, **row_tiling(K))
    return out, residual, inv_rms
