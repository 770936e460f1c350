"""`x @ W.T`, or `x @ W` if `backward`, on FP8 tensor cores. The weight is taken as it is, and `x` is rounded:

    scales   float32 [M', K' / 128]   the largest magnitude of each 128 values in a row, over 448; rows lie together
    codes    e4m3 [M', K']            x / scale, to the nearest code

Zeros pad `M` to a multiple of 16 and `K` to one of 128. The matmul itself is cuBLAS's, which has it only for Hopper.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.block_fp8.decode import Fp8Blocks, decode_reference
from qtrain_kernels.lora.spare_columns import pad_into
from qtrain_kernels.runtime import Index, Pointer, constant, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, with_dense_rows

BLOCK = 128
_BLOCK_M = 16
_SMALLEST_PEAK = constant(2.0**-100)  # keeps the reciprocal of a zero run's scale finite


def quantize_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    runs = F.pad(x.float(), (0, -x.shape[1] % BLOCK, 0, -len(x) % _BLOCK_M)).unflatten(1, (-1, BLOCK))
    scales = runs.abs().amax(2).clamp(min=2.0**-100) / 448
    return (runs * (1 / scales[..., None])).flatten(1).to(torch.float8_e4m3fn), scales.T.contiguous().T


@jit
def _quantize_runs_kernel(
    x_ptr: Pointer,
    stride: Index,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    M: Index,
    K: Index,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    runs = tl.cdiv(K, BLOCK)
    run = tl.program_id(0) % runs
    m = (tl.program_id(0) // runs).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    k = run * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(x_ptr + m * stride + k, mask=(m < M) & (k < K), other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), axis=1, keep_dims=True), _SMALLEST_PEAK) / 448
    tl.store(scales_ptr + run * tl.cdiv(M, BLOCK_M) * BLOCK_M + m, scale)
    tl.store(codes_ptr + m * runs * BLOCK + k, (x * (1 / scale)).to(codes_ptr.dtype.element_ty))


def quantize_triton(x: Tensor) -> tuple[Tensor, Tensor]:
    x, tiles, runs = with_dense_rows(x), ceil_div(len(x), _BLOCK_M), ceil_div(x.shape[1], BLOCK)
    codes = x.new_empty(tiles * _BLOCK_M, runs * BLOCK, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(runs, len(codes), dtype=torch.float32)
    launch(
        _quantize_runs_kernel, (tiles * runs,), x, x.stride(0), codes, scales, *x.shape, BLOCK_M=_BLOCK_M, BLOCK=BLOCK
    )
    return codes, scales.T


def matmul_reference(x: Tensor, weight: Fp8Blocks, backward: bool) -> Tensor:
    codes, scales = quantize_reference(x)
    rounded = (codes.float() * scales.repeat_interleave(BLOCK, dim=1))[: len(x), : x.shape[1]]
    decode_reference((dense := rounded.new_empty(weight.codes.shape)).T, weight)
    with torch.autocast(x.device.type, enabled=False):
        return (rounded @ (dense if backward else dense.T)).to(x.dtype)


@dispatch(matmul_reference)
def matmul(x: Tensor, weight: Fp8Blocks, backward: bool) -> Tensor:
    codes, scales = (weight.codes.T, weight.scales.T) if backward else (weight.codes, weight.scales)
    N, whole = len(codes), (len(scales) * BLOCK, scales.shape[1] * BLOCK)
    if not len(x):
        return x.new_empty(0, N)
    if codes.shape != whole or not codes.is_contiguous():  # FP8 operands must lie along the summed axis
        padded = codes.new_empty(whole)
        pad_into(padded[:N], codes)
        padded[N:] = 0
        codes = padded
    scales = F.pad(scales, (0, -scales.shape[1] % 4)).contiguous()  # cuBLAS reads them 16 bytes at a time

    x_codes, x_scales = quantize_triton(x)
    recipes = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    right = codes.view(torch.float8_e4m3fn).T
    out = F.scaled_mm(x_codes, right, x_scales, recipes[0], scales.T, recipes[1], output_dtype=x.dtype)
    return out[: len(x), :N].contiguous()
