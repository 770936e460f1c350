"""The grouped matmul: each row times its own expert's matrix, with the thin terms added to the float32 sums.

    out[m] = x[m] @ W[e].T + left[m] @ right[e].T + bias[e]          e is the expert of row m

`W` is `[E, N, K]`, in 16 bits with any strides, or still encoded, or as 8-bit codes like `x` (see `eight_bit.matmul`).
`left` `[rows, R]` and `right` `[E, N, R]` are LoRA's term. With `gathers`, `x` has a row for each token instead.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder, of_expert
from qtrain_kernels.eight_bit.matmul import LowRank, matmul_reference
from qtrain_kernels.eight_bit.quantize import Rotated
from qtrain_kernels.experts.routing import Routing
from qtrain_kernels.runtime import Block, GpuInfo, Index, Pointer, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2, with_dense_rows


class Encoded(NamedTuple):
    """Matrices that are decoded inside the matmul. Only the kernel takes them, and only without an `order`."""

    decoder: TileDecoder
    is_transposed: bool  # so that the sum runs over their outputs, as in the backward pass


def grouped_matmul_reference(
    out: Tensor,
    x: Any,
    weights: Any,
    routing: Routing,
    gathers: bool = False,
    low_rank: LowRank | None = None,
    bias: Tensor | None = None,
    adds: bool = False,
) -> Tensor:
    for expert, rows in routing.spans():
        sources = routing.tokens[rows] if gathers else rows
        with torch.autocast(out.device.type, enabled=False):
            if isinstance(x, Rotated):
                sums = matmul_reference(_picked(x, sources), _picked(weights, expert), torch.float32)
            else:
                sums = x[sources].float() @ weights[expert].float().T
            if low_rank:
                sums.addmm_(low_rank[0][rows].float(), low_rank[1][expert].float().T)
        if bias is not None:
            sums += bias[expert]
        out[rows] = sums + out[rows] if adds else sums
    return out


def _picked(x: Rotated, index: Any) -> Rotated:
    return Rotated(x.codes[index], x.scales[index], None if x.outliers is None else x.outliers[index], x.scheme)


@jit
def _add_term(out: Block, term: Pointer, expert: Index, m: Block, n: Block, RANK: tl.constexpr) -> Block:
    left_ptr, right_ptr, stride_e, stride_n, stride_r = term
    for first in tl.static_range(0, RANK, 16):
        r = first + tl.arange(0, 16)
        left = tl.load(left_ptr + m[:, None] * RANK + r[None, :], mask=r[None, :] < RANK, other=0.0)
        offsets = expert * stride_e + n[None, :] * stride_n + r[:, None] * stride_r
        out = tl.dot(left, tl.load(right_ptr + offsets, mask=r[:, None] < RANK, other=0.0), out, input_precision="ieee")
    return out


@jit
def _grouped_matmul_kernel(
    out_ptr: Pointer,
    out_stride: Index,
    x_ptr: Pointer,
    x_stride: Index,
    tokens_ptr: Pointer,
    tiles_ptr: Pointer,
    weights: Pointer,
    scales: Pointer,
    outliers: Pointer,
    low_rank: Pointer,
    bias_ptr: Pointer,
    bias_stride: Index,
    N: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    ADDS: tl.constexpr,
    STRIDES: tl.constexpr,
    DECODE_TILE: tl.constexpr,
    OPTIONS: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    index, tiles_n = tl.program_id(0), tl.cdiv(N, BLOCK_N)
    tile, tile_n = tl.swizzle2d(index // tiles_n, index % tiles_n, tl.num_programs(0) // tiles_n, tiles_n, 8)
    expert, first_n = tl.load(tiles_ptr + 3 * tile).to(tl.int64), tile_n * BLOCK_N
    first_m, end = tl.load(tiles_ptr + 3 * tile + 1), tl.load(tiles_ptr + 3 * tile + 2)
    if first_m >= end:
        return

    # Past an edge, other rows and columns are read again, which spares the loop its masks.
    out_m, out_n = (first_m + tl.arange(0, BLOCK_M)).to(tl.int64), first_n + tl.arange(0, BLOCK_N)
    m, n = tl.minimum(out_m, end - 1), out_n if N % BLOCK_N == 0 else out_n % N
    source = m if tokens_ptr is None else tl.load(tokens_ptr + m).to(tl.int64)
    own = weights + expert * STRIDES[0] if DECODE_TILE is None else of_expert(weights, STRIDES, expert)

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if x_ptr.dtype.element_ty == tl.int8 else tl.float32)
    for first_k in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        k = first_k + tl.arange(0, BLOCK_K)
        inside = (k < K) | (K % BLOCK_K == 0)
        x = tl.load(x_ptr + source[:, None] * x_stride + k[None, :], mask=inside[None, :], other=0.0)
        if DECODE_TILE is None:
            w = tl.load(own + n[None, :] * STRIDES[1] + k[:, None] * STRIDES[2], mask=inside[:, None], other=0.0)
        elif IS_TRANSPOSED:
            w = tl.trans(DECODE_TILE(own, first_n, first_k, N, K, OPTIONS, BLOCK_N, BLOCK_K).to(x.dtype))
        else:
            w = DECODE_TILE(own, first_k, first_n, K, N, OPTIONS, BLOCK_K, BLOCK_N).to(x.dtype)
        sums = tl.dot(x, w, sums, input_precision="ieee", out_dtype=sums.dtype)

    out = sums.to(tl.float32)
    if scales is not None:
        out = out * tl.load(scales[0] + source)[:, None] * tl.load(scales[1] + expert * N + n)[None, :]
    if bias_ptr is not None:
        out += tl.load(bias_ptr + expert * bias_stride + n).to(tl.float32)[None, :]
    if outliers is not None:
        out = _add_term(out, outliers, expert, source, n, 16)
    if low_rank is not None:
        out = _add_term(out, low_rank, expert, m, n, RANK)
    out_ptr += out_m[:, None] * out_stride + out_n[None, :]
    is_own = (out_m[:, None] < end) & (out_n[None, :] < N)
    if ADDS:
        out += tl.load(out_ptr, mask=is_own, other=0.0).to(tl.float32)
    tl.store(out_ptr, out, mask=is_own)


class _Tiling(NamedTuple):
    block_n: int
    block_k: int
    num_warps: int
    stages: int
    registers: int | None = None


def _tiling(block_m: int, N: int, dtype: torch.dtype, encoded: Encoded | None, gpu: GpuInfo) -> _Tiling:
    """For 128 rows on Hopper, the best of a sweep on an H200."""
    if dtype == torch.float32:  # no tensor cores
        return _Tiling(64, 32, 8, 2)
    if encoded and block_m <= 32:
        return _Tiling(64, 128, 4, 3)
    if encoded:
        return (
            _Tiling(128, 64, 4, 3) if encoded.is_transposed else _Tiling(128, 64, 8, 3, 128 if gpu.is_hopper else None)
        )
    if N <= 64:  # LoRA's factors
        return _Tiling(max(16, next_power_of_2(N)), 64, 4, 4)
    if block_m == 128 and gpu.is_hopper and -N % 256 <= N // 8:
        return _Tiling(256, 128 // dtype.itemsize, 8, 4)
    return _Tiling(128, 128 // dtype.itemsize, 8 if block_m > 64 else 4, 3)


def _term(left: Tensor | None, right: Tensor | None) -> tuple[Any, ...] | None:
    return None if left is None or right is None else (left.contiguous(), right, *right.stride())


@dispatch(grouped_matmul_reference)
def grouped_matmul(
    out: Tensor,
    x: Any,
    weights: Any,
    routing: Routing,
    gathers: bool = False,
    low_rank: LowRank | None = None,
    bias: Tensor | None = None,
    adds: bool = False,
) -> Tensor:
    """Fill `out`, whose rows are dense, or if `adds` add to it."""
    scales = outliers = None
    reading: tuple[Any, ...]
    if isinstance(x, Rotated):
        scales, outliers = (x.scales, weights.scales), _term(x.outliers, weights.outliers)
        x, weights = x.codes, weights.codes
    if encoded := weights if isinstance(weights, Encoded) else None:
        decoder = encoded.decoder
        weights, reading = decoder.tensors, (decoder.strides, decoder.function, decoder.options, encoded.is_transposed)
    else:
        reading = weights.stride(), None, None, False

    x, N, bias = with_dense_rows(x), out.shape[1], bias if bias is None else with_dense_rows(bias)
    tiling = _tiling(routing.tile_rows, N, x.dtype, encoded, gpu_info(out.device))
    launch(
        _grouped_matmul_kernel,
        (len(routing.tiles) * ceil_div(N, tiling.block_n),),
        out,
        out.stride(0),
        x,
        x.stride(0),
        routing.tokens if gathers else None,
        routing.tiles,
        weights,
        scales,
        outliers,
        low_rank and _term(*low_rank),
        bias,
        0 if bias is None else bias.stride(0),
        N,
        x.shape[1],
        low_rank[0].shape[1] if low_rank else 0,
        adds,
        **dict(zip(("STRIDES", "DECODE_TILE", "OPTIONS", "IS_TRANSPOSED"), reading, strict=True)),
        BLOCK_M=routing.tile_rows,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        STAGES=tiling.stages,
        num_warps=tiling.num_warps,
        maxnreg=tiling.registers,
    )
    return out
