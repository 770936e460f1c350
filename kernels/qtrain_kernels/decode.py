"""Decodes a whole weight of any format, given that format's tile decoder.

A tile decoder is a `@jit` function `(tensors, first_k, first_n, K, N, OPTIONS, BLOCK_K, BLOCK_N)`. It returns the
float32 `[BLOCK_K, BLOCK_N]` tile of the transposed weight that starts at `[first_k, first_n]`. It masks its own loads;
entries outside the weight may hold anything finite. If it has an `order`, its row `k` belongs to the input `order[k]`.

With `strides` it stands for a stack of experts' weights, whose tensors follow one another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div


class FewRowsTiling(NamedTuple):
    block_k: int
    run: int  # the neighbouring inputs that one thread decodes
    stages: int
    registers: int | None = None


# The best of a sweep on an H100. With 72 registers, seven programs share a processor.
IN_REGISTERS = FewRowsTiling(128, 32, 3, 72)
THROUGH_MEMORY = FewRowsTiling(32, 2, 1)  # for other cards, and where each input has a scale of its own


def tiling_for_groups(group_size: int) -> FewRowsTiling:
    return IN_REGISTERS if group_size in (16, 32, 64) or group_size % 128 == 0 else THROUGH_MEMORY


def aligned_if_alone(group_size: int, groups: int) -> int:
    """A row's only group may as well end with a tile, which then fetches one scale for all its inputs."""
    return ceil_div(group_size, 128) * 128 if groups == 1 else group_size


class TileDecoder(NamedTuple):
    """A format's `@jit` function, its arguments, and the launch shapes that suit it."""

    function: Any
    tensors: tuple[Tensor, ...]
    options: tuple[float | str, ...]
    block_k: int
    block_n: int
    num_warps: int
    few_rows: FewRowsTiling = IN_REGISTERS
    order: Tensor | None = None
    has_one_bit_fields: bool = False  # a thread with fewer than 32 inputs must then share its word, through memory
    strides: tuple[int, ...] | None = None  # from one expert to the next, for each of the tensors


@jit
def of_expert(tensors: Pointer, STRIDES: tl.constexpr, expert: Index) -> Pointer:
    own: Pointer = ()
    for index in tl.static_range(len(tensors)):
        own += (tensors[index] + expert * STRIDES[index],)
    return own


@jit
def _load_tile(
    tensors: Pointer,
    first_k: Index,
    first_n: Index,
    K: Index,
    N: Index,
    OPTIONS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Block:
    k, n = first_k + tl.arange(0, BLOCK_K)[:, None], first_n + tl.arange(0, BLOCK_N)[None, :]
    offsets = k.to(tl.int64) * OPTIONS[0] + n.to(tl.int64) * OPTIONS[1]
    return tl.load(tensors[0] + offsets, mask=(k < K) & (n < N), other=0.0).to(tl.float32)


def dense_decoder(transposed: Tensor) -> TileDecoder:
    """Of `[K, N]`, or of a stack of them."""
    strides = transposed.stride()
    return TileDecoder(_load_tile, (transposed,), strides[-2:], 64, 64, 4, strides=strides[:-2] or None)


@jit
def input_of(order_ptr: Pointer, k: Block, K: Index) -> Block:
    if order_ptr is not None:
        k = tl.load(order_ptr + k, mask=k < K, other=0)
    return k


@jit
def _decode_kernel(
    out_ptr: Pointer,
    stride_e: Index,
    stride_k: Index,
    stride_n: Index,
    tensors: Pointer,
    order_ptr: Pointer,
    bounds_ptr: Pointer,
    K: Index,
    N: Index,
    STRIDES: tl.constexpr,
    DECODE_TILE: tl.constexpr,
    OPTIONS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALONG_K: tl.constexpr,
) -> None:
    if STRIDES is not None:
        expert = tl.program_id(1).to(tl.int64)
        if bounds_ptr is not None:  # noqa: SIM102  decided as it compiles
            if tl.load(bounds_ptr + expert) == tl.load(bounds_ptr + expert + 1):
                return
        out_ptr, tensors = out_ptr + expert * stride_e, of_expert(tensors, STRIDES, expert)
        if order_ptr is not None:
            order_ptr += expert * K

    index, tiles_k, tiles_n = tl.program_id(0), tl.cdiv(K, BLOCK_K), tl.cdiv(N, BLOCK_N)
    first_k = (index % tiles_k if ALONG_K else index // tiles_n) * BLOCK_K
    first_n = (index // tiles_k if ALONG_K else index % tiles_n) * BLOCK_N
    tile = DECODE_TILE(tensors, first_k, first_n, K, N, OPTIONS, BLOCK_K, BLOCK_N)

    k = first_k + tl.arange(0, BLOCK_K)[:, None]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    offsets = input_of(order_ptr, k, K).to(tl.int64) * stride_k + n.to(tl.int64) * stride_n
    tl.store(out_ptr + offsets, tile, mask=(k < K) & (n < N))


def decode_tiles(out: Tensor, decoder: TileDecoder, bounds: Tensor | None = None) -> None:
    """Fill `out`, `[K, N]` with any strides, with the transposed weight. An `order` wants dense rows.

    For a stack it is `[E, K, N]`, and experts whose two `bounds` are equal are left out.
    """
    *_, K, N = (out := out if decoder.strides else out[None]).shape
    launch(
        _decode_kernel,
        (ceil_div(K, decoder.block_k) * ceil_div(N, decoder.block_n), len(out)),
        out,
        *out.stride(),
        decoder.tensors,
        decoder.order,
        bounds,
        K,
        N,
        STRIDES=decoder.strides,
        DECODE_TILE=decoder.function,
        OPTIONS=decoder.options,
        BLOCK_K=decoder.block_k,
        BLOCK_N=decoder.block_n,
        ALONG_K=out.stride(1) < out.stride(2),  # most of the bytes are written, so tiles follow `out`'s dense axis
        num_warps=decoder.num_warps,
    )


def decode_by(reference: Callable[..., None], tile_decoder: Callable[..., TileDecoder]) -> Callable[..., None]:
    """A format's `decode(out, weight)`."""
    return dispatch(reference)(lambda out, weight: decode_tiles(out, tile_decoder(weight)))
