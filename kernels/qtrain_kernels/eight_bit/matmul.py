"""The matmul of two quantized matrices, with the terms that stay in 16 bits added to its float32 sums.

    out = x.scales * (x.codes @ w.codes.T) * w.scales + x.outliers @ w.outliers.T + left @ right.T + bias

`left` `[M, R]` and `right` `[N, R]`, with any strides, are LoRA's term. All but the first term are optional.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.quantize import Rotated
from qtrain_kernels.runtime import (
    Block,
    GpuInfo,
    Index,
    Pointer,
    describe,
    dispatch,
    gpu_info,
    has_gluon,
    jit,
    launch,
    tl,
)
from qtrain_kernels.sizes import ceil_div

LowRank = tuple[Tensor, Tensor]


def matmul_reference(
    x: Rotated, w: Rotated, dtype: torch.dtype, low_rank: LowRank | None = None, bias: Tensor | None = None
) -> Tensor:
    with torch.autocast(x.codes.device.type, enabled=False):
        out = (x.codes.float() @ w.codes.float().T).mul_(x.scales[:, None]).mul_(w.scales)
    for left, right in [(x.outliers, w.outliers), low_rank or (None, None)]:
        if left is not None and right is not None:
            out.addmm_(left.float(), right.float().T)
    return (out if bias is None else out + bias).to(dtype)


@jit
def _load_codes(
    codes: Pointer,
    first: Index,
    first_k: Index,
    rows: Index,
    K: Index,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> Block:
    if DESCRIPTORS:
        tile = codes.load([first, first_k])
    else:
        row, k = (first + tl.arange(0, ROWS)[:, None]) % rows, first_k + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(codes + row.to(tl.int64) * K + k, mask=k < K, other=0.0)
    return tile


@jit
def _load_factors(
    term: Pointer, m: Block, n: Block, M: Index, N: Index, first_r: Index, RANK: tl.constexpr, BLOCK_R: tl.constexpr
) -> tuple[Block, Block]:
    left_ptr, left_stride_m, left_stride_r, right_ptr, right_stride_n, right_stride_r = term
    r = first_r + tl.arange(0, BLOCK_R)
    left_offset = m[:, None] * left_stride_m + r[None, :] * left_stride_r
    right_offset = n[None, :] * right_stride_n + r[:, None] * right_stride_r
    left = tl.load(left_ptr + left_offset, mask=(m[:, None] < M) & (r[None, :] < RANK), other=0.0)
    return left, tl.load(right_ptr + right_offset, mask=(n[None, :] < N) & (r[:, None] < RANK), other=0.0)


@jit
def _matmul_kernel(
    out_ptr: Pointer,
    out_descriptor: Pointer,
    x_codes: Pointer,
    w_codes: Pointer,
    x_scales_ptr: Pointer,
    w_scales_ptr: Pointer,
    outliers: Pointer,
    low_rank: Pointer,
    bias_ptr: Pointer,
    M: Index,
    N: Index,
    K: Index,
    RANK: tl.constexpr,
    EARLY_RANK: tl.constexpr,
    IS_INT8: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_PERSISTENT: tl.constexpr,
) -> None:
    tiles_m, tiles_n, steps = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), tl.cdiv(K, BLOCK_K)
    tl.assume(steps > 0)  # or a second loop is built for no steps, whose buffers overflow shared memory at high ranks
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=IS_PERSISTENT):
        # Tiles go down a band of rows before they go across, so those that run together share operands in the cache.
        tile_m, tile_n = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, 16)
        first_m, first_n = tile_m * BLOCK_M, tile_n * BLOCK_N

        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if IS_INT8 else tl.float32)
        for step in range(steps):
            x = _load_codes(x_codes, first_m, step * BLOCK_K, M, K, BLOCK_M, BLOCK_K, DESCRIPTORS)
            w = _load_codes(w_codes, first_n, step * BLOCK_K, N, K, BLOCK_N, BLOCK_K, DESCRIPTORS)
            sums = tl.dot(x, tl.trans(w), sums, out_dtype=sums.dtype)

        m, n = first_m + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N)
        # The tensor cores idle from here on, so as much as fits is fetched at once and waited for once.
        early: Block = ()
        if outliers is not None:
            early += (_load_factors(outliers, m, n, M, N, 0, 16, 16),)
        for first_r in tl.static_range(0, EARLY_RANK, 16):
            early += (_load_factors(low_rank, m, n, M, N, first_r, RANK, 16),)

        out = sums.to(tl.float32) * tl.load(x_scales_ptr + m, mask=m < M, other=0.0)[:, None]
        out *= tl.load(w_scales_ptr + n, mask=n < N, other=0.0)[None, :]
        if bias_ptr is not None:
            out += tl.load(bias_ptr + n, mask=n < N, other=0.0).to(tl.float32)[None, :]
        for index in tl.static_range(len(early)):
            out = tl.dot(early[index][0], early[index][1], out, input_precision="ieee")
        for first_r in tl.static_range(EARLY_RANK, RANK, 32):
            left, right = _load_factors(low_rank, m, n, M, N, first_r, RANK, 32)
            out = tl.dot(left, right, out, input_precision="ieee")

        if out_descriptor is not None:
            # In halves, since a whole tile would not fit in shared memory beside the operands.
            halves = tl.reshape(out.to(out_ptr.dtype.element_ty), (BLOCK_M, 2, BLOCK_N // 2))
            low, high = tl.split(tl.permute(halves, (0, 2, 1)))
            out_descriptor.store([first_m, first_n], low)
            out_descriptor.store([first_m, first_n + BLOCK_N // 2], high)
        else:
            inside = (m[:, None] < M) & (n[None, :] < N)
            tl.store(out_ptr + m[:, None].to(tl.int64) * N + n[None, :], out, mask=inside)


class _Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    is_persistent: bool = False  # a program for each processor, not for each tile


def _tiling(M: int, N: int, dtype: torch.dtype, gpu: GpuInfo) -> _Tiling:
    if N <= 64:  # LoRA's factors: bound by reading x, so every processor needs rows
        block_n = 32 if N <= 32 else 64
        return (
            _Tiling(64, block_n, 256, 4, 6 if gpu.is_hopper else 3)
            if 32 * gpu.processors <= M
            else _Tiling(16, block_n, 512, 4, 3)
        )
    if dtype == torch.float32:  # its last matmuls run without tensor cores, in registers
        return _Tiling(64, 64, 128, 4, 3)
    if not gpu.is_hopper:
        return _Tiling(128, 128, 128, 8, 3)
    if ceil_div(M, 128) * ceil_div(N, 256) < gpu.processors:
        return _Tiling(64, 128, 128, 4, 4)
    return _Tiling(128, 256, 128, 8, 3, is_persistent=True)


def _term(left: Tensor | None, right: Tensor | None) -> tuple[Any, ...] | None:
    return None if left is None or right is None else (left, *left.stride(), right, *right.stride())


@functools.cache
def _hopper_matmul() -> Any:
    if not has_gluon():
        return None
    from qtrain_kernels.eight_bit import hopper_matmul

    return hopper_matmul


@dispatch(matmul_reference)
def matmul(
    x: Rotated, w: Rotated, dtype: torch.dtype, low_rank: LowRank | None = None, bias: Tensor | None = None
) -> Tensor:
    (M, K), N = x.codes.shape, len(w.codes)
    out = x.codes.new_empty(M, N, dtype=dtype)
    if not out.numel():
        return out

    gpu, bias = gpu_info(out.device), bias if bias is None else bias.contiguous()
    terms = [(x.outliers, w.outliers)] * (x.outliers is not None) + [low_rank] * bool(low_rank)
    if gpu.is_hopper and (hopper := _hopper_matmul()) and hopper.serves(out, terms, gpu.processors):
        hopper.multiply(out, x, w, terms, bias, gpu.processors)
        return out

    tiling = _tiling(M, N, dtype, gpu)
    block_m, block_n, block_k = tiling[:3]
    operands = [None, x.codes, w.codes]
    if descriptors := gpu.is_hopper and block_k <= 256:
        operands[1:] = describe(x.codes, block_m, block_k), describe(w.codes, block_n, block_k)
        if N * out.element_size() % 16 == 0:
            operands[0] = describe(out, block_m, block_n // 2)

    tiles, rank = ceil_div(M, block_m) * ceil_div(N, block_n), low_rank[0].shape[1] if low_rank else 0
    launch(
        _matmul_kernel,
        (min(tiles, gpu.processors) if tiling.is_persistent else tiles,),
        out,
        *operands,
        x.scales,
        w.scales,
        _term(x.outliers, w.outliers),
        low_rank and _term(*low_rank),
        bias,
        M,
        N,
        K,
        RANK=rank,
        EARLY_RANK=rank if rank <= 48 else 0,
        IS_INT8=x.codes.dtype == torch.int8,
        DESCRIPTORS=descriptors,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        IS_PERSISTENT=tiling.is_persistent,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return out
