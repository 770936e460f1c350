"""`rms_norm`, with its result cast to 8 bits and never stored in 16."""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.quantize import (
    WIDEST_TILE,
    Rotated,
    Scheme,
    cast_reference,
    cast_triton,
    hadamard,
    peak_bits,
    rotate,
    row_tiling,
    run_columns,
    scale_of,
    store_codes,
    without_kept,
)
from qtrain_kernels.rms_norm import rms_norm_reference, rms_norm_triton
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl


def norm_and_cast_reference(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, scheme: Scheme
) -> tuple[Rotated, Tensor, Tensor]:
    """Return the cast `normed`, `stream` and `inv_rms`."""
    normed, stream, inv_rms = rms_norm_reference(x, branch, weight, eps, dtype)
    return cast_reference(normed, scheme), stream, inv_rms


@jit
def _read_stream(x_ptr: Pointer, branch_ptr: Pointer, m: Index, k: Block, K: Index) -> Block:
    stream = tl.load(x_ptr + m * K + k, mask=k < K, other=0.0)
    if branch_ptr is not None:
        branch = tl.load(branch_ptr + m * K + k, mask=k < K, other=0.0)
        stream = (stream.to(tl.float32) + branch.to(tl.float32)).to(stream.dtype)
    return stream.to(tl.float32)


@jit
def _norm_and_cast_kernel(
    x_ptr: Pointer,
    branch_ptr: Pointer,
    weight_ptr: Pointer,
    stream_ptr: Pointer,
    inv_rms_ptr: Pointer,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    kept_ptr: Pointer,
    channels_ptr: Pointer,
    is_kept_ptr: Pointer,
    hadamard_ptr: Pointer,
    eps: float,
    K: Index,
    RUNS: tl.constexpr,
) -> None:
    m, k, padded = tl.program_id(0).to(tl.int64), run_columns(0, RUNS), tl.cdiv(K, 64) * 64
    stream = _read_stream(x_ptr, branch_ptr, m, k, K)
    if branch_ptr is not None:
        tl.store(stream_ptr + m * K + k, stream, mask=k < K)
    inv_rms = tl.rsqrt(tl.sum(stream * stream) / K + eps)
    tl.store(inv_rms_ptr + m, inv_rms)

    normed = stream * inv_rms * tl.load(weight_ptr + k, mask=k < K, other=0.0).to(tl.float32)
    rotated = rotate(without_kept(normed, is_kept_ptr, k, K), hadamard_ptr)
    scale = scale_of(peak_bits(rotated), codes_ptr)
    tl.store(scales_ptr + m, scale)
    store_codes(codes_ptr + m * padded + k, rotated, scale, k < padded)

    if kept_ptr is not None:
        slot = tl.arange(0, 16)
        channels = tl.load(channels_ptr + slot)
        kept = _read_stream(x_ptr, branch_ptr, m, channels, K) * inv_rms * tl.load(weight_ptr + channels).to(tl.float32)
        tl.store(kept_ptr + m * 16 + slot, kept)


def norm_and_cast_triton(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, scheme: Scheme
) -> tuple[Rotated, Tensor, Tensor]:
    M, K = x.shape
    if K > WIDEST_TILE:
        normed, stream, inv_rms = rms_norm_triton(x, branch, weight, eps, dtype)
        return cast_triton(normed, scheme), stream, inv_rms

    x = stream = x.contiguous()
    if branch is not None:
        branch, stream = branch.contiguous(), torch.empty_like(x)
    out, inv_rms = Rotated.empty(x, K, scheme, dtype), x.new_empty(M, dtype=torch.float32)
    tensors = (branch, weight.contiguous(), stream, inv_rms, *out.pointers())
    launch(_norm_and_cast_kernel, (M,), x, *tensors, hadamard(x.device, dtype), eps, K, **row_tiling(K))
    return out, stream, inv_rms


norm_and_cast = dispatch(norm_and_cast_reference, norm_and_cast_triton)
