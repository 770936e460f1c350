"""Decodes a weight of any format straight to rotated 8-bit codes, given its tile decoder and its rows' scales.

Its reference is `quantize` of the decoded weight, which also gives the scales. They are constants, so it is run once.
The forward matmul sums over the inputs and takes the rows of `W`; the backward one takes those of `W.T`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder, decode_tiles, dense_decoder, input_of, of_expert
from qtrain_kernels.eight_bit.quantize import ORDER, Scheme, hadamard, store_codes
from qtrain_kernels.runtime import Block, Index, Pointer, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div
from qtrain_kernels.tiles import in_thread_order


class _Tiling(NamedTuple):
    rows: int
    columns: int
    registers: int | None
    programs_per_processor: int  # as many as those registers allow


# The best of a sweep on an H100. Two runs double the rotation's work, but give each thread 32 neighbouring inputs.
_ONE_RUN, _TWO_RUNS = _Tiling(128, ORDER, 128, 4), _Tiling(64, 2 * ORDER, 168, 3)


@jit
def _shuffled(rows: Block, BACKWARD: tl.constexpr, SHUFFLES: tl.constexpr) -> Block:
    """The rotation's sum may run in any order. Forward, this one lets a tile be decoded in the tensor cores' registers.
    Backward, each thread stores four columns to shared memory, and this one keeps them off its neighbours' banks."""
    if SHUFFLES and BACKWARD:
        rows = tl.reshape(tl.permute(tl.reshape(rows, (rows.shape[0], 16, 4)), (0, 2, 1)), rows.shape)
    elif SHUFFLES:
        rows = in_thread_order(rows, rows.shape[1] // 4)
    return rows


@jit
def _decode_and_quantize_kernel(
    codes_ptr: Pointer,
    stride: Index,
    scales_ptr: Pointer,
    stack_strides: Index,
    is_outlier_ptr: Pointer,
    hadamard_ptr: Pointer,
    tensors: Pointer,
    order_ptr: Pointer,
    rows: Index,
    columns: Index,
    span: Index,
    STRIDES: tl.constexpr,
    DECODE_TILE: tl.constexpr,
    OPTIONS: tl.constexpr,
    BACKWARD: tl.constexpr,
    SHUFFLES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    if STRIDES is not None:
        expert = tl.program_id(2).to(tl.int64)
        codes_ptr, scales_ptr = codes_ptr + expert * stack_strides[0], scales_ptr + expert * stack_strides[1]
        tensors = of_expert(tensors, STRIDES, expert)
        if order_ptr is not None:
            order_ptr += expert * rows

    first, start = tl.program_id(0) * BLOCK_COLUMNS, tl.program_id(1) * span
    i, j = tl.arange(0, BLOCK_COLUMNS)[:, None], tl.arange(0, BLOCK_COLUMNS)[None, :]
    column = first + j
    # A zero line of H drops a column, for less than masking every tile would cost.
    is_used = column < columns
    if is_outlier_ptr is not None:
        is_used &= tl.load(is_outlier_ptr + column, mask=is_used, other=0) == 0
    if BLOCK_COLUMNS > 64:
        is_used &= i // 64 == j // 64
    rotation = tl.load(hadamard_ptr + i % 64 * 64 + j % 64, mask=is_used, other=0.0)
    rotation = tl.trans(_shuffled(rotation, BACKWARD, SHUFFLES))

    for first_row in tl.range(start, tl.minimum(start + span, rows), BLOCK_ROWS, num_stages=3):
        stored_row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        row, is_row = input_of(order_ptr, stored_row, rows), stored_row < rows
        scale = tl.load(scales_ptr + row, mask=is_row, other=1.0)
        if BACKWARD:
            tile = DECODE_TILE(tensors, first_row, first, rows, columns, OPTIONS, BLOCK_ROWS, BLOCK_COLUMNS)
        else:
            tile = tl.trans(DECODE_TILE(tensors, first, first_row, columns, rows, OPTIONS, BLOCK_COLUMNS, BLOCK_ROWS))
        rotated = tl.dot(_shuffled(tile.to(rotation.dtype), BACKWARD, SHUFFLES), rotation)
        store_codes(codes_ptr + row.to(tl.int64) * stride + column, rotated, scale, is_row)


def decode_and_quantize_tiles(
    codes: Tensor,
    columns: int,
    scales: Tensor,
    decoder: TileDecoder,
    scheme: Scheme,
    dtype: torch.dtype,
    backward: bool,
) -> None:
    """Fill `codes`, which may be a slice of a group's, with rows of `columns` values rounded to `dtype` on the way.

    For a stack, `codes` and `scales` have a first axis for the experts.
    """
    *stack, rows, _ = codes.shape
    if decoder.order is not None and not backward:  # a rotated run needs neighbouring inputs, which no tile then has
        decode_tiles(dense := codes.new_empty(*stack, columns, rows, dtype=dtype), decoder)
        decoder = dense_decoder(dense)

    gpu, tiling = gpu_info(codes.device), _ONE_RUN
    if not gpu.is_hopper or dtype == torch.float32:  # more must then be held in registers
        tiling = tiling._replace(registers=None)
    elif decoder.has_one_bit_fields and not backward and columns % _TWO_RUNS.columns == 0:
        tiling = _TWO_RUNS
    strips, experts = ceil_div(columns, tiling.columns), math.prod(stack)
    parts = _parts_of_a_strip(strips * experts, places=tiling.programs_per_processor * gpu.processors)
    span = ceil_div(rows, parts * tiling.rows) * tiling.rows
    launch(
        _decode_and_quantize_kernel,
        (strips, ceil_div(rows, span), experts),
        codes,
        codes.stride(-2),
        scales,
        (codes.stride(0), scales.stride(0)) if stack else None,
        scheme.is_outlier,
        hadamard(codes.device, dtype),
        decoder.tensors,
        decoder.order,
        rows,
        columns,
        span,
        STRIDES=decoder.strides,
        DECODE_TILE=decoder.function,
        OPTIONS=decoder.options,
        BACKWARD=backward,
        SHUFFLES=not gpu.has_tensor_memory,  # see `in_thread_order`
        BLOCK_ROWS=tiling.rows,
        BLOCK_COLUMNS=tiling.columns,
        maxnreg=tiling.registers,
    )


def _parts_of_a_strip(strips: int, places: int) -> int:
    """A program fetches its next tiles' codes while it rotates one, so few and long ones are best: a single wave of
    them if that nearly fills the GPU, and else two, which even out."""
    waves = 1 if places % strips < places / 20 else 2
    return max(1, waves * places // strips)
