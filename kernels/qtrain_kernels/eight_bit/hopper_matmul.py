"""`matmul` on Hopper, in Gluon. One warp fetches tiles into a ring in shared memory, and two groups of four warps each
multiply half the rows. So the next tile arrives while this one is scaled and stored, and the 16-bit terms arrive
through the same ring, 16 ranks to a chunk and four chunks to a stage.

Gluon has no interpreter, and its names change between releases: import this only with one that it was compiled for.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia import hopper as on_host

from qtrain_kernels.eight_bit.quantize import Rotated
from qtrain_kernels.runtime import Block, Index, Pointer, launch
from qtrain_kernels.sizes import ceil_div

_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

_STAGES = {256: 4, 128: 6}  # by a tile's columns: all that shared memory holds
_NARROW_TIME = 0.54  # of a wide tile's
_BAND = gl.constexpr(16)


@gluon.jit
def _corner(tile: Index, M: Index, N: Index, BLOCK_N: gl.constexpr) -> Index:
    """Tiles go down a band of rows before they go across, so those that run together share operands in the cache."""
    in_band = _BAND * gl.cdiv(N, BLOCK_N)
    first = tile // in_band * _BAND
    height = gl.minimum(gl.cdiv(M, 128) - first, _BAND)
    return (first + tile % in_band % height) * 128, tile % in_band // height * BLOCK_N


@gluon.jit
def _chunk_in(ring: Pointer, stage: Index, PLACE: gl.constexpr, left: Pointer, right: Pointer) -> Pointer:
    """The stage's bytes as factors: the left one's two halves, and the right one in the order that it is stored in."""
    STAGES: gl.constexpr = ring[1].shape[0]
    lefts = _reinterpret(ring[0], left.dtype, [8 * STAGES, 64, 16], left.layout)
    rights = _reinterpret(ring[1], right.dtype, [4 * STAGES, right.block_shape[0], right.block_shape[1]], right.layout)
    place = 4 * stage + PLACE
    return lefts.index(2 * place), lefts.index(2 * place + 1), rights.index(place)


@gluon.jit
def _claim(ring: Pointer, count: Index, BYTES: gl.constexpr) -> Pointer:
    """Wait until that stage is free. Return it, and the barrier that tells when so many bytes have arrived."""
    STAGES: gl.constexpr = ring[1].shape[0]
    stage = count % STAGES
    mbarrier.wait(ring[3].index(stage), count // STAGES & 1 ^ 1)
    mbarrier.expect(ring[2].index(stage), BYTES)
    return stage, ring[2].index(stage)


@gluon.jit
def _fetch(
    ring: Pointer, x_codes: Pointer, w_codes: Pointer, terms: Pointer, sizes: Index, CHUNKS: gl.constexpr
) -> None:
    xs, ws = ring[0], ring[1]
    M, N, K = sizes
    BLOCK_N: gl.constexpr = ws.shape[1]
    count = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, 128) * gl.cdiv(N, BLOCK_N), gl.num_programs(0)):
        m, n = _corner(tile, M, N, BLOCK_N)
        for k in range(0, K, 128):
            stage, arrived = _claim(ring, count, (128 + BLOCK_N) * 128)
            _load(w_codes, [n, k], arrived, ws.index(stage))
            for half in gl.static_range(2):
                _load(x_codes, [m + 64 * half, k], arrived, xs.index(2 * stage + half))
            count += 1

        for first in gl.static_range(0, len(CHUNKS), 4):
            stage, arrived = _claim(ring, count, (128 + BLOCK_N) * 32 * min(4, len(CHUNKS) - first))
            for chunk in gl.static_range(first, min(first + 4, len(CHUNKS))):
                _fetch_chunk(ring, stage, chunk % 4, terms[CHUNKS[chunk] % 16], m, n, CHUNKS[chunk] // 16 * 16)
            count += 1


@gluon.jit
def _fetch_chunk(ring: Pointer, stage: Index, PLACE: gl.constexpr, term: Pointer, m: Index, n: Index, r: Index) -> None:
    left, right = term
    buffers, arrived = _chunk_in(ring, stage, PLACE, left, right), ring[2].index(stage)
    for half in gl.static_range(2):
        _load(left, [m + 64 * half, r], arrived, buffers[half])
    _load(right, [r, n] if right.block_shape[0] == 16 else [n, r], arrived, buffers[2])


@gluon.jit
def _add_chunk(
    values: Block, ring: Pointer, stage: Index, PLACE: gl.constexpr, term: Pointer, HALF: gl.constexpr
) -> Block:
    buffers = _chunk_in(ring, stage, PLACE, term[0], term[1])
    right = buffers[2] if buffers[2].shape[0] == 16 else buffers[2].permute((1, 0))
    return hopper.warpgroup_mma(buffers[HALF], right, values, is_async=True)


@gluon.jit
def _halves(x: Block) -> Block:
    return gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def _multiply(
    ring: Pointer,
    out: Pointer,
    staging: Pointer,
    vectors: Pointer,
    terms: Pointer,
    sizes: Index,
    CHUNKS: gl.constexpr,
    HAS_BIAS: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    xs, ws, full, empty = ring
    x_scales_ptr, w_scales_ptr, bias_ptr = vectors
    M, N, K = sizes
    STAGES: gl.constexpr = ws.shape[0]
    BLOCK_N: gl.constexpr = ws.shape[1]
    IS_INT8: gl.constexpr = xs.dtype == gl.int8  # for which Triton has no instruction of 256 columns
    OF_SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128 if IS_INT8 else BLOCK_N, 32])
    OF_VALUES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    count = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, 128) * gl.cdiv(N, BLOCK_N), gl.num_programs(0)):
        first_m, first_n = _corner(tile, M, N, BLOCK_N)
        first_m += 64 * HALF
        m = first_m + gl.arange(0, 64, gl.SliceLayout(1, OF_VALUES))
        n = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(0, OF_VALUES))
        x_scales = gl.load(x_scales_ptr + m, mask=m < M, other=0.0)
        w_scales = gl.load(w_scales_ptr + n, mask=n < N, other=0.0)

        sums = gl.zeros((64, BLOCK_N), gl.int32 if IS_INT8 else gl.float32, OF_SUMS)
        for k in range(0, K, 128):
            stage = count % STAGES
            mbarrier.wait(full.index(stage), count // STAGES & 1)
            x, w = xs.index(2 * stage + HALF), ws.index(stage).permute((1, 0))
            sums = hopper.warpgroup_mma_wait(1, deps=(hopper.warpgroup_mma(x, w, sums, is_async=True),))
            mbarrier.arrive(empty.index((count + STAGES - 1) % STAGES), pred=k > 0)
            count += 1
        sums = hopper.warpgroup_mma_wait(0, deps=(sums,))
        mbarrier.arrive(empty.index((count - 1) % STAGES))

        values = gl.convert_layout(sums, OF_VALUES, assert_trivial=True).to(gl.float32)
        values = values * x_scales[:, None] * w_scales[None, :]
        if HAS_BIAS:
            values += gl.load(bias_ptr + n, mask=n < N, other=0.0).to(gl.float32)[None, :]
        for first in gl.static_range(0, len(CHUNKS), 4):
            stage = count % STAGES
            mbarrier.wait(full.index(stage), count // STAGES & 1)
            for chunk in gl.static_range(first, min(first + 4, len(CHUNKS))):
                values = _add_chunk(values, ring, stage, chunk % 4, terms[CHUNKS[chunk] % 16], HALF)
            values = hopper.warpgroup_mma_wait(0, deps=(values,))
            mbarrier.arrive(empty.index(stage))
            count += 1

        parts = _halves(values.to(out.dtype))
        if BLOCK_N == 256:
            parts = _halves(parts[0]) + _halves(parts[1])
        for part in gl.static_range(len(parts)):  # through two buffers in turn
            buffer = staging.index(2 * HALF + part % 2)
            tma.store_wait(1)
            buffer.store(parts[part])
            hopper.fence_async_shared()
            _store(out, [first_m, first_n + 64 * part], buffer)
    tma.store_wait(0)


@gluon.jit
def _hopper_matmul_kernel(
    x_scales_ptr: Pointer,
    w_scales_ptr: Pointer,
    bias_ptr: Pointer,
    out: Pointer,
    x_codes: Pointer,
    w_codes: Pointer,
    first_left: Pointer,
    first_right: Pointer,
    second_left: Pointer,
    second_right: Pointer,
    M: Index,
    N: Index,
    K: Index,
    CHUNKS: gl.constexpr,  # each one's first rank, plus the index of its term
    STAGES: gl.constexpr,
) -> None:
    ring = (
        gl.allocate_shared_memory(x_codes.dtype, [2 * STAGES, 64, 128], x_codes.layout),
        gl.allocate_shared_memory(w_codes.dtype, [STAGES, w_codes.block_shape[0], 128], w_codes.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),  # that a stage is full
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),  # that both halves have read it
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring[2].index(stage), count=1)
        mbarrier.init(ring[3].index(stage), count=2)
    staging = gl.allocate_shared_memory(out.dtype, [4, 64, 64], out.layout)

    HAS_BIAS: gl.constexpr = bias_ptr is not None
    vectors, sizes = (x_scales_ptr, w_scales_ptr, bias_ptr if HAS_BIAS else w_scales_ptr), (M, N, K)
    terms: Pointer = ()
    if first_left is not None:
        terms += ((first_left, first_right),)
    if second_left is not None:
        terms += ((second_left, second_right),)
    gl.warp_specialize(
        [
            (_multiply, (ring, out, staging, vectors, terms, sizes, CHUNKS, HAS_BIAS, 0)),
            (_multiply, (ring, out, staging, vectors, terms, sizes, CHUNKS, HAS_BIAS, 1)),
            (_fetch, (ring, x_codes, w_codes, terms, sizes, CHUNKS)),
        ],
        [4, 1],
        [240, 24],
    )


Term = tuple[Tensor, Tensor]


def serves(out: Tensor, terms: Sequence[Term], processors: int) -> bool:
    """Whether descriptors can address every operand, and the tiles keep half the processors busy."""
    (M, N), lefts = out.shape, [left for left, _ in terms]
    is_large = N > 64 and 2 * ceil_div(M, 128) * ceil_div(N, 128) >= processors
    rights = [right if right.stride(1) == 1 else right.T for _, right in terms]
    return is_large and out.element_size() == 2 and all(map(_is_addressable, (out, *lefts, *rights)))


def multiply(out: Tensor, x: Rotated, w: Rotated, terms: Sequence[Term], bias: Tensor | None, processors: int) -> None:
    (M, N), K = out.shape, x.codes.shape[1]
    wide, narrow = (ceil_div(M, 128) * ceil_div(N, columns) for columns in (256, 128))
    is_narrow = _NARROW_TIME * ceil_div(narrow, processors) < ceil_div(wide, processors)
    block_n, tiles = (128, narrow) if is_narrow else (256, wide)

    factors: list[Any] = [None] * 4
    for index, (left, right) in enumerate(terms):
        factors[2 * index] = _describe(left, 64, 16)
        factors[2 * index + 1] = (
            _describe(right, block_n, 16) if right.stride(1) == 1 else _describe(right.T, 16, block_n)
        )
    chunks = tuple(first + index for index, (left, _) in enumerate(terms) for first in range(0, left.shape[1], 16))
    matrices = _describe(out, 64, 64), _describe(x.codes, 64, 128), _describe(w.codes, block_n, 128), *factors
    launch(
        _hopper_matmul_kernel,
        (min(tiles, processors),),
        x.scales,
        w.scales,
        bias,
        *matrices,
        M,
        N,
        K,
        CHUNKS=chunks,
        STAGES=_STAGES[block_n],
        maxnreg=168,  # for each of three groups at the start; those that multiply then take the fetching one's
    )


class TensorDescriptor(on_host.TensorDescriptor):
    def __post_init__(self) -> None:
        """`serves` has made its checks, which for seven descriptors take as long as the launch."""


def _is_addressable(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.stride(0) % 8 == 0 and x.data_ptr() % 16 == 0


def _describe(x: Tensor, rows: int, columns: int) -> Any:
    return TensorDescriptor(x, x.shape, x.stride(), [rows, columns], _layout(columns, x.dtype))


@functools.cache
def _layout(columns: int, dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout(min(128, columns * dtype.itemsize), 8 * dtype.itemsize, rank=2)
