"""QuIP#'s orthogonal transform of each row of a matrix, with the vectors on either side of it.

    U = kron(factor, S) / sqrt(size)        S: Sylvester's Hadamard matrix, of the order that makes up the size

    enter(x) = scales * (U.T @ (signs * place(x)))      [M, width] to [M, size]
    leave(z) = take(signs * (U @ (scales * z)))         [M, size] to [M, width]

`place` puts column `i` at `(first + i) % size`, among zeros, and `take` reads the same places. So each of the two is
the other's transpose.

A row is viewed as a matrix and multiplied from both sides, `left @ row @ right`, where `U` is `kron(left, right)` up to
its scale. Tensor cores do that faster than butterflies run. The kernel rounds each matmul's operands to the row's
dtype; the references compute in float32 throughout.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.eight_bit.quantize import Rotated, Scheme, peak_bits, quantize, round_rows, scale_of, store_codes
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import next_power_of_2, with_dense_rows
from qtrain_kernels.sylvester import sylvester


class Side(NamedTuple):
    """The tensors are float32 and contiguous."""

    signs: Tensor  # [size], of any real values
    factor: Tensor | None  # a square matrix with rows of norm sqrt(order), so that entries of 1 and -1 round exactly
    scales: Tensor | None  # [size]
    width: int
    first: int = 0

    @property
    def size(self) -> int:
        return len(self.signs)

    @property
    def sylvester_order(self) -> int:
        return self.size // (1 if self.factor is None else len(self.factor))


def _halves(side: Side, columns: int, transposed: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`left` and `right` for a row viewed with so many columns."""
    left, right = (sylvester(order, side.signs.device, dtype) for order in (side.sylvester_order // columns, columns))
    if side.factor is None:
        return left, right
    factor = side.factor.T if transposed else side.factor
    kronecker = left.new_empty(len(factor), len(left), len(factor), len(left))
    torch.mul(factor[:, None, :, None], left[:, None], out=kronecker)
    return kronecker.view(side.size // columns, -1), right


def _squarest_columns(side: Side) -> int:
    return min(side.sylvester_order, 1 << (side.size - 1).bit_length() // 2)


def _transform_reference(rows: Tensor, side: Side, transposed: bool) -> Tensor:
    left, right = _halves(side, _squarest_columns(side), transposed, torch.float32)
    with torch.autocast(rows.device.type, enabled=False):
        return (left @ (rows.unflatten(1, (len(left), -1)) @ (right * side.size**-0.5))).flatten(1)


def enter_reference(x: Tensor, side: Side) -> Tensor:
    placed = x if side.width == side.size else F.pad(x, (0, side.size - side.width))
    out = _transform_reference((placed.roll(side.first, 1) if side.first else placed) * side.signs, side, True)
    return (out if side.scales is None else out.mul_(side.scales)).to(x.dtype)


def enter_and_quantize_reference(x: Tensor, side: Side, quant_dtype: torch.dtype) -> Rotated:
    """As `quantize` of `enter`, but with no further rotation."""
    return round_rows(F.pad(enter_reference(x.float(), side), (0, -side.size % 64)), Scheme(quant_dtype))


def leave_reference(z: Tensor, side: Side, out: Tensor, addend: Tensor | None = None) -> None:
    """Fill `out` with the result plus `addend`, which is one row or a matrix, and may be `out` itself."""
    rows = _transform_reference(z.float() if side.scales is None else z * side.scales, side, False).mul_(side.signs)
    rows = (rows.roll(-side.first, 1) if side.first else rows)[:, : side.width]
    out.copy_(rows if addend is None else rows.add_(addend))


@jit
def _places(first_line: Index, VIEW: tl.constexpr) -> tuple[Block, Block]:
    """A tile of the row's matrix: each entry's place in the row, and whether it has one."""
    line, column = first_line + tl.arange(0, VIEW[2])[:, None], tl.arange(0, VIEW[3])[None, :]
    return line * VIEW[1] + column, (line < VIEW[0]) & (column < VIEW[1])


@jit
def _columns(first_line: Index, VIEW: tl.constexpr, WINDOW: tl.constexpr) -> tuple[Block, Block]:
    """The same for the row as it is stored, which is `WINDOW[1]` columns from the place `WINDOW[0]`."""
    column, inside = _places(first_line, VIEW)
    if WINDOW[0] > 0:
        column = (column + (VIEW[0] * VIEW[1] - WINDOW[0])) % (VIEW[0] * VIEW[1])
    return column, inside & (column < WINDOW[1])


@jit
def _load_multipliers(vector_ptr: Pointer, first_line: Index, VIEW: tl.constexpr) -> Block:
    if vector_ptr is None:
        multipliers = 1.0
    else:
        place, inside = _places(first_line, VIEW)
        multipliers = tl.load(vector_ptr + place, mask=inside, other=0.0)
    return multipliers


@jit
def _load_square(ptr: Pointer, first_i: Index, first_j: Index, ORDER: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    i, j = first_i + tl.arange(0, BLOCK)[:, None], first_j + tl.arange(0, BLOCK)[None, :]
    return tl.load(ptr + i * ORDER + j, mask=(i < ORDER) & (j < ORDER), other=0.0)


@jit
def _transformed_tile(
    row_ptr: Pointer,
    first_line: Index,
    constants: Block,
    right: Block,
    VIEW: tl.constexpr,
    WINDOW: tl.constexpr,
) -> Block:
    """`constants` is `left` and the two vectors: their values if a row is one tile, and else their pointers."""
    LINES: tl.constexpr = VIEW[0]
    BLOCK: tl.constexpr = VIEW[2]
    BLOCK_COLUMNS: tl.constexpr = VIEW[3]
    mixed = tl.zeros((BLOCK, BLOCK_COLUMNS), tl.float32)
    for first in range(0, LINES, BLOCK):
        if LINES <= BLOCK:
            left, before = constants[0], constants[1]
        else:
            left = _load_square(constants[0], first_line, first, LINES, BLOCK)
            before = _load_multipliers(constants[1], first, VIEW)
        column, inside = _columns(first, VIEW, WINDOW)
        values = tl.load(row_ptr + column, mask=inside, other=0.0).to(tl.float32) * before
        mixed = tl.dot(left, values.to(left.dtype), mixed, input_precision="ieee")
    # Each matmul is brought back to the row's own norm, which float16 can hold.
    mixed = tl.dot((mixed * LINES**-0.5).to(right.dtype), right, input_precision="ieee") * VIEW[1] ** -0.5
    return mixed * (constants[2] if LINES <= BLOCK else _load_multipliers(constants[2], first_line, VIEW))


@jit
def _transform_kernel(
    x_ptr: Pointer,
    x_stride: Index,
    out_ptr: Pointer,
    out_stride: Index,
    addend_ptr: Pointer,
    addend_stride: Index,
    row_scales_ptr: Pointer,
    left_ptr: Pointer,
    right_ptr: Pointer,
    before_ptr: Pointer,
    after_ptr: Pointer,
    M: Index,
    VIEW: tl.constexpr,
    X_WINDOW: tl.constexpr,
    OUT_WINDOW: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes many rows, since the two matrices are as large as a row."""
    LINES: tl.constexpr = VIEW[0]
    BLOCK: tl.constexpr = VIEW[2]
    right = _load_square(right_ptr, 0, 0, VIEW[1], VIEW[3])
    if LINES <= BLOCK:
        left = _load_square(left_ptr, 0, 0, LINES, BLOCK)
        constants = left, _load_multipliers(before_ptr, 0, VIEW), _load_multipliers(after_ptr, 0, VIEW)
    else:
        constants = left_ptr, before_ptr, after_ptr

    for row in tl.range(tl.program_id(0), M, tl.num_programs(0), num_stages=STAGES):
        m = tl.cast(row, tl.int64)
        for first in range(0, LINES, BLOCK):
            tile = _transformed_tile(x_ptr + m * x_stride, first, constants, right, VIEW, X_WINDOW)
            column, inside = _columns(first, VIEW, OUT_WINDOW)
            if addend_ptr is not None:
                tile += tl.load(addend_ptr + m * addend_stride + column, mask=inside, other=0.0).to(tl.float32)
            if row_scales_ptr is None:
                tl.store(out_ptr + m * out_stride + column, tile, mask=inside)
            else:
                scale = scale_of(peak_bits(tile), out_ptr)
                tl.store(row_scales_ptr + m, scale)
                store_codes(out_ptr + m * out_stride + column, tile, scale, inside)


class _View(NamedTuple):
    """A row as a matrix, and the part of it that a program holds."""

    lines: int
    columns: int
    tile_lines: int
    tile_columns: int


def _view(x: Tensor, side: Side) -> _View:
    # Only Hopper's shared memory holds two matrices and a row of 128 by 128. float32 runs without tensor cores.
    edge = 32 if x.dtype == torch.float32 else 128 if gpu_info(x.device).is_hopper else 64
    columns = min(_squarest_columns(side), edge)
    lines = side.size // columns
    tile = [min(max(16, next_power_of_2(size)), edge) for size in (lines, columns)]  # 16 is tl.dot's least
    return _View(lines, columns, *tile)


def _launch_transform(
    x: Tensor, side: Side, out: Tensor, entering: bool, addend: Tensor | None = None, row_scales: Tensor | None = None
) -> None:
    view = _view(x, side)
    share = max(64 * 64, view.tile_lines * view.tile_columns) / 128**2  # of a processor
    # With three stages a row arrives during the work on the one before, but an addend or more tiles take that room.
    is_crowded = share >= 0.5 and (addend is not None or view.lines > view.tile_lines)

    x, addend = with_dense_rows(x), None if addend is None else with_dense_rows(addend)
    vectors, windows = (side.signs, side.scales), ((side.first, side.width), (0, side.size))
    step = 1 if entering else -1
    launch(
        _transform_kernel,
        (min(len(x), int(gpu_info(x.device).processors / share)),),
        x,
        x.stride(0),
        out,
        out.stride(0),
        addend,
        0 if addend is None else addend.expand_as(out).stride(0),
        row_scales,
        *_halves(side, view.columns, entering, x.dtype),
        *vectors[::step],
        len(x),
        tuple(view),
        *windows[::step],
        STAGES=2 if is_crowded else 3,
        num_warps=8 if share >= 0.5 else 4,
        num_stages=2,
    )


@dispatch(enter_reference)
def enter(x: Tensor, side: Side) -> Tensor:
    _launch_transform(x, side, out := x.new_empty(len(x), side.size), entering=True)
    return out


@dispatch(enter_and_quantize_reference)
def enter_and_quantize(x: Tensor, side: Side, quant_dtype: torch.dtype) -> Rotated:
    if (view := _view(x, side)).lines > view.tile_lines:  # the row's peak is known only after its last tile
        return quantize(enter(x, side), Scheme(quant_dtype), rotates=False)
    out = Rotated.empty(x, side.size, Scheme(quant_dtype), x.dtype)
    out.codes[:, side.size :].zero_()
    _launch_transform(x, side, out.codes, entering=True, row_scales=out.scales)
    return out


@dispatch(leave_reference)
def leave(z: Tensor, side: Side, out: Tensor, addend: Tensor | None = None) -> None:
    """`out`'s rows must be contiguous."""
    _launch_transform(z, side, out, entering=False, addend=addend)
