"""Decodes a whole weight of any format, given that format's tile decoder.

A tile decoder is a `@jit` function `(tensors, first_k, first_n, K, N, OPTIONS, BLOCK_K, BLOCK_N)`. It returns the
float32 `[BLOCK_K, BLOCK_N]` tile of the transposed weight that starts at `[first_k, first_n]`, with the inputs in
their natural order. It masks its own loads; entries outside the weight may hold anything finite.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from qtrain_kernels.runtime import Index, Pointer, ceil_div, jit, launch, tl


class TileDecoder(NamedTuple):
    """A format's `@jit` function, its arguments, and the launch shape that suits it."""

    function: Any
    tensors: tuple[Tensor, ...]
    options: tuple[float, ...]
    block_k: int
    block_n: int
    num_warps: int


@jit
def _decode_kernel(
    out_ptr: Pointer,
    stride_k: Index,
    stride_n: Index,
    tensors: Pointer,
    K: Index,
    N: Index,
    DECODE_TILE: tl.constexpr,
    OPTIONS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALONG_K: tl.constexpr,
) -> None:
    index, tiles_k, tiles_n = tl.program_id(0), tl.cdiv(K, BLOCK_K), tl.cdiv(N, BLOCK_N)
    first_k = (index % tiles_k if ALONG_K else index // tiles_n) * BLOCK_K
    first_n = (index // tiles_k if ALONG_K else index % tiles_n) * BLOCK_N
    tile = DECODE_TILE(tensors, first_k, first_n, K, N, OPTIONS, BLOCK_K, BLOCK_N)

    k = first_k + tl.arange(0, BLOCK_K)[:, None]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    tl.store(out_ptr + k.to(tl.int64) * stride_k + n.to(tl.int64) * stride_n, tile, mask=(k < K) & (n < N))


def decode_tiles(out: Tensor, decoder: TileDecoder) -> None:
    """Fill `out`, `[K, N]` with any strides, with the transposed weight."""
    K, N = out.shape
    launch(
        _decode_kernel,
        (ceil_div(K, decoder.block_k) * ceil_div(N, decoder.block_n),),
        out,
        *out.stride(),
        decoder.tensors,
        K,
        N,
        DECODE_TILE=decoder.function,
        OPTIONS=decoder.options,
        BLOCK_K=decoder.block_k,
        BLOCK_N=decoder.block_n,
        ALONG_K=out.stride(0) < out.stride(1),  # most of the bytes are written, so tiles follow `out`'s dense axis
        num_warps=decoder.num_warps,
    )
