"""Rounds a panel of a weight's columns in order, and takes each step's errors out of the columns still to come.

    columns       float32 [P, N]   a column to a line, contiguous; overwritten with the errors
    corrections   float32 [P, P]   how much of line i's error to take from line j; read only right of the diagonal

On a grid, a step is one column and a code is `clamp(round(value / scale) + zero)`, with `scales` and `zeros` `[P, N]`.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, with_dense_rows

PANEL = 128
_BLOCK_N = 32


def round_in_steps(
    columns: Tensor, corrections: Tensor, step: int, nearest: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """Return the codes. `nearest` maps `[step, N]` to its codes and their values."""
    codes = []
    for first in range(0, len(columns), step):
        current, later = slice(first, first + step), slice(first + step, None)
        own_codes, values = nearest(columns[current])
        codes.append(own_codes)
        columns[later].addmm_(corrections[current, later].T, columns[current].sub_(values), alpha=-1)
    return torch.cat(codes)


def nearest_on_grid(columns: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    codes = (columns / scales).round_().add_(zeros).clamp_(0, 2**bits - 1)
    return codes.to(torch.uint8), codes.sub_(zeros).mul_(scales)


def round_to_grid_reference(columns: Tensor, corrections: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    grids = zip(scales, zeros, strict=True)
    return round_in_steps(columns, corrections, 1, lambda column: nearest_on_grid(column, *next(grids), bits))


@jit
def _round_to_grid_kernel(
    columns_ptr: Pointer,
    corrections_ptr: Pointer,
    corrections_stride: Index,
    scales_ptr: Pointer,
    zeros_ptr: Pointer,
    codes_ptr: Pointer,
    P: Index,
    N: Index,
    LARGEST: tl.constexpr,
    PANEL: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    line, n = tl.arange(0, PANEL)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    columns = tl.load(columns_ptr + line * N + n, mask=(line < P) & (n < N), other=0.0)

    for current in range(P):
        scales = tl.load(scales_ptr + current * N + n, mask=n < N, other=1.0).to(tl.float32)
        zeros = tl.load(zeros_ptr + current * N + n, mask=n < N, other=0).to(tl.float32)
        column = tl.sum(tl.where(line == current, columns, 0.0), axis=0, keep_dims=True)
        steps = (tl.div_rn(column, scales) + 12582912.0) - 12582912.0  # 1.5 * 2**23 leaves no room for a fraction
        codes = tl.minimum(tl.maximum(steps + zeros, 0.0), LARGEST)
        errors = column - (codes - zeros) * scales
        tl.store(codes_ptr + current * N + n, codes.to(tl.uint8), mask=n < N)
        tl.store(columns_ptr + current * N + n, errors, mask=n < N)
        is_later = (line > current) & (line < P)
        columns -= tl.load(corrections_ptr + current * corrections_stride + line, mask=is_later, other=0.0) * errors


@dispatch(round_to_grid_reference)
def round_to_grid(columns: Tensor, corrections: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    assert len(columns) <= PANEL and columns.is_contiguous() and scales.shape == zeros.shape == columns.shape
    codes, corrections = torch.empty_like(columns, dtype=torch.uint8), with_dense_rows(corrections)
    arguments = (corrections, corrections.stride(0), scales.contiguous(), zeros.contiguous(), codes, *columns.shape)
    grid = (ceil_div(columns.shape[1], _BLOCK_N),)
    launch(_round_to_grid_kernel, grid, columns, *arguments, LARGEST=2.0**bits - 1, PANEL=PANEL, BLOCK_N=_BLOCK_N)
    return codes
