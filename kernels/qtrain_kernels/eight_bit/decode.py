"""Decodes a weight of any format straight to rotated 8-bit codes, given its tile decoder and its rows' scales.

Its reference is `cast` of the decoded weight, which also gives the scales. They are constants, so it is run once.
The forward product sums over the inputs and takes the rows of `W`; the backward one takes those of `W.T`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder, decode_tiles, input_of
from qtrain_kernels.eight_bit.cast import ORDER, Scheme, hadamard, run_columns, store_codes
from qtrain_kernels.runtime import Block, Index, Pointer, card_of, ceil_div, jit, launch, tl
from qtrain_kernels.tiles import in_thread_order

# The best of a sweep on an H100.
_BLOCK_ROWS = 128
_PROGRAMS_PER_PROCESSOR = 8  # each takes several tiles, and fetches the next ones' codes while it rotates one


@jit
def _shuffled(rows: Block, BACKWARD: tl.constexpr) -> Block:
    """The rotation's sum may run in any order. Forward, this one lets a tile be decoded in the tensor cores' registers.
    Backward, each thread stores four columns to shared memory, and this one keeps them off its neighbours' banks."""
    if BACKWARD:
        rows = tl.reshape(tl.permute(tl.reshape(rows, (rows.shape[0], 16, 4)), (0, 2, 1)), rows.shape)
    else:
        rows = in_thread_order(rows, 16)
    return rows


@jit
def _decode_and_cast_kernel(
    codes_ptr: Pointer,
    stride: Index,
    scales_ptr: Pointer,
    is_kept_ptr: Pointer,
    hadamard_ptr: Pointer,
    tensors: Pointer,
    order_ptr: Pointer,
    rows: Index,
    columns: Index,
    span: Index,
    DECODE_TILE: tl.constexpr,
    OPTIONS: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    first, start = tl.program_id(0) * 64, tl.program_id(1) * span
    column = first + tl.arange(0, 64)[None, :]
    # A zero line of H drops a column, for less than masking every tile would cost.
    is_used = column < columns
    if is_kept_ptr is not None:
        is_used &= tl.load(is_kept_ptr + column, mask=is_used, other=0) == 0
    rotation = tl.trans(_shuffled(tl.load(hadamard_ptr + run_columns(0, 64), mask=is_used, other=0.0), BACKWARD))

    for first_row in tl.range(start, tl.minimum(start + span, rows), BLOCK_ROWS, num_stages=3):
        stored_row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        row, is_row = input_of(order_ptr, stored_row, rows), stored_row < rows
        scale = tl.load(scales_ptr + row, mask=is_row, other=1.0)
        if BACKWARD:
            tile = DECODE_TILE(tensors, first_row, first, rows, columns, OPTIONS, BLOCK_ROWS, 64)
        else:
            tile = tl.trans(DECODE_TILE(tensors, first, first_row, columns, rows, OPTIONS, 64, BLOCK_ROWS))
        rotated = tl.dot(_shuffled(tile.to(rotation.dtype), BACKWARD), rotation)
        store_codes(codes_ptr + row.to(tl.int64) * stride + column, rotated, scale, is_row)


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
    return tl.load(tensors[0] + k.to(tl.int64) * N + n, mask=(k < K) & (n < N), other=0.0).to(tl.float32)


def decode_and_cast_tiles(
    codes: Tensor,
    columns: int,
    scales: Tensor,
    decoder: TileDecoder,
    scheme: Scheme,
    dtype: torch.dtype,
    backward: bool,
) -> None:
    """Fill `codes`, which may be a slice of a group's, with rows of `columns` values rounded to `dtype` on the way."""
    if decoder.order is not None and not backward:  # a rotated run needs neighbouring inputs, which no tile then has
        decode_tiles(dense := codes.new_empty(columns, len(codes), dtype=dtype), decoder)
        decoder = decoder._replace(function=_load_tile, tensors=(dense,), options=(), order=None)

    runs = ceil_div(columns, ORDER)
    share = ceil_div(runs * len(codes), _PROGRAMS_PER_PROCESSOR * card_of(codes.device).processors)
    span = ceil_div(share, _BLOCK_ROWS) * _BLOCK_ROWS
    launch(
        _decode_and_cast_kernel,
        (runs, ceil_div(len(codes), span)),
        codes,
        codes.stride(0),
        scales,
        scheme.is_kept,
        hadamard(codes.device, dtype),
        decoder.tensors,
        decoder.order,
        len(codes),
        columns,
        span,
        DECODE_TILE=decoder.function,
        OPTIONS=decoder.options,
        BACKWARD=backward,
        BLOCK_ROWS=_BLOCK_ROWS,
    )
