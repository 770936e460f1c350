"""Decodes a weight of any format straight to rotated 8-bit codes, given its tile decoder and its rows' scales.

Its reference is `cast` of the decoded weight, which also gives the scales. They are constants, so it is run once.
The forward product sums over the inputs and takes the rows of `W`; the backward one takes those of `W.T`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.eight_bit.cast import Scheme, hadamard, rotate, store_codes, without_kept
from qtrain_kernels.runtime import Index, Pointer, ceil_div, jit, launch, tl

_BLOCK_ROWS, _BLOCK_COLUMNS, _WARPS = 64, 128, 4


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
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    first_row = tl.program_id(1) * BLOCK_ROWS
    row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    scale = tl.load(scales_ptr + row, mask=row < rows, other=1.0)

    for run in tl.static_range(BLOCK_COLUMNS // 64):
        # A run past the end repeats the last one, since a tile decoder may assume that its tile starts inside.
        first = tl.minimum(tl.program_id(0) * (BLOCK_COLUMNS // 64) + run, (columns - 1) // 64) * 64
        column = first + tl.arange(0, 64)[None, :]
        if BACKWARD:
            tile = DECODE_TILE(tensors, first_row, first, rows, columns, OPTIONS, BLOCK_ROWS, 64)
        else:
            tile = tl.trans(DECODE_TILE(tensors, first, first_row, columns, rows, OPTIONS, 64, BLOCK_ROWS))
        tile = without_kept(tl.where(column < columns, tile, 0.0), is_kept_ptr, column, columns)
        store_codes(codes_ptr + row.to(tl.int64) * stride + column, rotate(tile, hadamard_ptr), scale, row < rows)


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
        (ceil_div(columns, _BLOCK_COLUMNS), ceil_div(len(codes), _BLOCK_ROWS)),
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
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
        num_warps=_WARPS,
    )
