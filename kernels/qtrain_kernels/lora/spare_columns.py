"""Matrices with unused columns after each row, through which LoRA's term joins a large matmul at almost no cost:

    x @ W.T + (x @ A.T) @ B.T = [x, x @ A.T] @ [W.T; B.T]

The kernel that makes `x` leaves the columns, and the matmul that reads `x` fills them. Autograd hands only tensors from
one to the other, so it is the storage that remembers. To all other code, `x` is a matrix whose rows lie a little apart.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

SPARE_COLUMNS = 128
_BLOCK = 64


def empty_with_spare_columns(like: Tensor, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    whole = like.new_empty(rows, width + SPARE_COLUMNS, dtype=dtype)
    vars(whole.untyped_storage())["has_spare_columns"] = True
    return _with_width(whole, width)


def widened(x: Tensor, width: int) -> Tensor | None:
    """`x` with spare columns up to that width, if it has the room. Nothing keeps what is written there."""
    has_room = "has_spare_columns" in vars(x.untyped_storage()) and x.stride() == (x.shape[1] + SPARE_COLUMNS, 1)
    return _with_width(x, width) if has_room and width <= x.stride(0) else None


def _with_width(x: Tensor, width: int) -> Tensor:
    """Not a view, or autograd would take a write to the spare columns for a change of `x`."""
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), (len(x), width), x.stride())


def pad_into_reference(*pairs: Tensor) -> None:
    """Of each two, fill the first with the second and then columns of zeros. All may have any strides."""
    for out, source in zip(pairs[::2], pairs[1::2], strict=True):
        out.copy_(F.pad(source, (0, out.shape[1] - source.shape[1])))


@jit
def _pad_tile(out_ptr: Pointer, source_ptr: Pointer, sizes: Index, tile: Index, BLOCK: tl.constexpr) -> None:
    out_stride_m, out_stride_r, source_stride_m, source_stride_r, M, R, width = sizes
    if tile >= 0 and tile * BLOCK < M:
        m = tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
        r = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
        values = tl.load(source_ptr + m * source_stride_m + r * source_stride_r, mask=(m < M) & (r < R), other=0.0)
        tl.store(out_ptr + m * out_stride_m + r * out_stride_r, values, mask=(m < M) & (r < width))


@jit
def _pad_kernel(out_ptr: Pointer, source_ptr: Pointer, sizes: Index, second: Pointer, BLOCK: tl.constexpr) -> None:
    _pad_tile(out_ptr, source_ptr, sizes, tl.program_id(0), BLOCK)
    if second is not None:
        _pad_tile(second[0], second[1], second[2], tl.program_id(0) - tl.cdiv(sizes[4], BLOCK), BLOCK)


@dispatch(pad_into_reference)
def pad_into(*pairs: Tensor) -> None:
    """One pair or two, in one launch."""
    outs, block = pairs[::2], 2 * _BLOCK if pairs[0].itemsize == 1 else _BLOCK  # so that a row fills a cache line
    first, *second = [
        (out, source, (*out.stride(), *source.stride(), *source.shape, out.shape[1]))
        for out, source in zip(outs, pairs[1::2], strict=True)
    ]
    grid = sum(ceil_div(len(out), block) for out in outs), ceil_div(max(out.shape[1] for out in outs), block)
    launch(_pad_kernel, grid, *first, second[0] if second else None, BLOCK=block)
