"""Decodes a weight of any format straight to rotated 8-bit codes, given its tile decoder and its rows' scales.

Its reference is `cast` of the decoded weight, which also gives the scales. They are constants, so it is run once.
The forward product sums over the inputs and takes the rows of `W`; the backward one takes those of `W.T`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.eight_bit.cast import ORDER, Scheme, hadamard, run_columns, store_codes
from qtrain_kernels.runtime import Index, Pointer, ceil_div, jit, launch, tl

_BLOCK_ROWS = 128  # on an H100, neither other tiles nor a pipelined loop over several were faster


@jit
def _decode_and_cast_kernel(
    codes_ptr: Pointer,
    stride: Index,
    scales_ptr: Pointer,
    is_kept_ptr: Pointer,
    hadamard_ptr: Pointer,
    tensors: Pointer,
    rows: Index,
    columns: Index,
    DECODE_TILE: tl.constexpr,
    OPTIONS: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    first, first_row = tl.program_id(0) * 64, tl.program_id(1) * BLOCK_ROWS
    column = first + tl.arange(0, 64)
    # A zero row of H drops a column, for less than masking every tile would cost.
    is_used = column < columns
    if is_kept_ptr is not None:
        is_used &= tl.load(is_kept_ptr + column, mask=is_used, other=0) == 0
    rotation = tl.load(hadamard_ptr + run_columns(0, 64), mask=is_used[:, None], other=0.0)

    row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    scale = tl.load(scales_ptr + row, mask=row < rows, other=1.0)
    if BACKWARD:
        tile = DECODE_TILE(tensors, first_row, first, rows, columns, OPTIONS, BLOCK_ROWS, 64)
    else:
        tile = tl.trans(DECODE_TILE(tensors, first, first_row, columns, rows, OPTIONS, 64, BLOCK_ROWS))
    rotated = tl.dot(tile.to(rotation.dtype), rotation)
    store_codes(codes_ptr + row.to(tl.int64) * stride + column[None, :], rotated, scale, row < rows)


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
    launch(
        _decode_and_cast_kernel,
        (ceil_div(columns, ORDER), ceil_div(len(codes), _BLOCK_ROWS)),
        codes,
        codes.stride(0),
        scales,
        scheme.is_kept,
        hadamard(codes.device, dtype),
        decoder.tensors,
        len(codes),
        columns,
        DECODE_TILE=decoder.function,
        OPTIONS=decoder.options,
        BACKWARD=backward,
        BLOCK_ROWS=_BLOCK_ROWS,
    )
