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


def pad_into_reference(out: Tensor, source: Tensor) -> None:
    """Fill `out` with `source` and then columns of zeros. Both may have any strides."""
    out.copy_(F.pad(source, (0, out.shape[1] - source.shape[1])))


@jit
def _pad_kernel(
    out_ptr: Pointer,
    out_stride_m: Index,
    out_stride_r: Index,
    source_ptr: Pointer,
    source_stride_m: Index,
    source_stride_r: Index,
    M: Index,
    R: Index,
    width: Index,
    BLOCK: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    r = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(source_ptr + m * source_stride_m + r * source_stride_r, mask=(m < M) & (r < R), other=0.0)
    tl.store(out_ptr + m * out_stride_m + r * out_stride_r, values, mask=(m < M) & (r < width))


@dispatch(pad_into_reference)
def pad_into(out: Tensor, source: Tensor) -> None:
    (M, width), block = out.shape, 2 * _BLOCK if out.itemsize == 1 else _BLOCK  # so that a row fills a cache line
    grid = ceil_div(M, block), ceil_div(width, block)
    launch(_pad_kernel, grid, out, *out.stride(), source, *source.stride(), *source.shape, width, BLOCK=block)
