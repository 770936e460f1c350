"""Attention's two matmuls, each straight from the codes and wholly in float32, for callers with their own softmax.

    scores         queries [B, Hq, Tq, D] with the turned keys   -> [B, Hq, Tq, T]
    weighted_sum   weights [B, Hq, Tq, T] with the values        -> [B, Hq, Tq, D]

Query head `h` uses head `h // (Hq / H)` of the codes. Queries and weights may have any strides.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.kv.codes import Coded, gather_half
from qtrain_kernels.kv.decode import decode_reference
from qtrain_kernels.kv.rotation import Rotation, cos_and_sin, turned
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK_TOKENS, _BLOCK_QUERIES = 32, 16
_PROGRAMS_PER_PROCESSOR = 4


def scores_reference(queries: Tensor, keys: Coded, rotation: Rotation) -> Tensor:
    return _grouped_matmul(queries, decode_reference(keys, torch.float32, rotation).mT)


def weighted_sum_reference(weights: Tensor, values: Coded) -> Tensor:
    return _grouped_matmul(weights, decode_reference(values, torch.float32))


def _grouped_matmul(rows: Tensor, matrices: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return (rows.float().unflatten(1, (matrices.shape[1], -1)) @ matrices[:, :, None]).flatten(1, 2)


@jit
def _lines(
    x_ptr: Pointer, strides: Index, lines: Index, steps: Index, HEADS: tl.constexpr, BLOCK_QUERIES: tl.constexpr
) -> Block:
    """This program's batch row and head, its column of the queries that share that head, and where those start."""
    blocks = tl.cdiv(lines, BLOCK_QUERIES)
    index = tl.program_id(0).to(tl.int64) // blocks
    row, head = index // HEADS, index % HEADS
    line = tl.program_id(0) % blocks * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)[:, None].to(tl.int64)
    query_head = (head * lines + line) // steps
    return row, head, line, x_ptr + row * strides[0] + query_head * strides[1] + line % steps * strides[2]


@jit
def _scores_kernel(
    out_ptr: Pointer,
    queries_ptr: Pointer,
    strides: Index,
    keys: Pointer,
    rotation: Pointer,
    scale: Index,
    lines: Index,
    steps: Index,
    length: Index,
    span: Index,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    row, head, line, queries_ptr = _lines(queries_ptr, strides, lines, steps, HEADS, BLOCK_QUERIES)
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    is_query = (line < lines) & (pair < HALF)
    query_low = tl.load(queries_ptr + pair * strides[3], mask=is_query, other=0.0).to(tl.float32)
    query_high = tl.load(queries_ptr + (pair + HALF) * strides[3], mask=is_query, other=0.0).to(tl.float32)
    out_ptr += ((row * HEADS + head) * lines + line) * length

    start = tl.program_id(1) * span
    for first in tl.range(start, tl.minimum(start + span, length), BLOCK_TOKENS, num_stages=1):
        token = first + tl.arange(0, BLOCK_TOKENS)[:, None]
        low = gather_half(keys, row, head, token, token < length, 0, HALF, E, C, BLOCK_HALF).to(tl.float32)
        high = gather_half(keys, row, head, token, token < length, 1, HALF, E, C, BLOCK_HALF).to(tl.float32)
        cos, sin = cos_and_sin(rotation, row, token, token < length, pair, HALF)
        low, high = turned(low, high, cos, sin)
        sums = tl.dot(query_low, tl.trans(low), input_precision="ieee")
        sums = tl.dot(query_high, tl.trans(high), sums, input_precision="ieee")
        tl.store(out_ptr + tl.trans(token), sums * scale, mask=(line < lines) & (tl.trans(token) < length))


@jit
def _weighted_sum_kernel(
    parts_ptr: Pointer,
    weights_ptr: Pointer,
    strides: Index,
    values: Pointer,
    lines: Index,
    steps: Index,
    length: Index,
    span: Index,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    row, head, line, weights_ptr = _lines(weights_ptr, strides, lines, steps, HEADS, BLOCK_QUERIES)
    sums_low = tl.zeros((BLOCK_QUERIES, BLOCK_HALF), tl.float32)
    sums_high = tl.zeros_like(sums_low)
    start = tl.program_id(1) * span
    for first in tl.range(start, tl.minimum(start + span, length), BLOCK_TOKENS, num_stages=1):
        token = first + tl.arange(0, BLOCK_TOKENS)[:, None]
        column = tl.trans(token).to(tl.int64)
        weights = tl.load(weights_ptr + column * strides[3], mask=(line < lines) & (column < length), other=0.0)
        low = gather_half(values, row, head, token, token < length, 0, HALF, E, C, BLOCK_HALF).to(tl.float32)
        high = gather_half(values, row, head, token, token < length, 1, HALF, E, C, BLOCK_HALF).to(tl.float32)
        sums_low = tl.dot(weights.to(tl.float32), low, sums_low, input_precision="ieee")
        sums_high = tl.dot(weights.to(tl.float32), high, sums_high, input_precision="ieee")

    pair = tl.arange(0, BLOCK_HALF)[None, :]
    parts_ptr += (((row * HEADS + head) * lines + line) * tl.num_programs(1) + tl.program_id(1)) * (2 * HALF) + pair
    tl.store(parts_ptr, sums_low, mask=(line < lines) & (pair < HALF))
    tl.store(parts_ptr + HALF, sums_high, mask=(line < lines) & (pair < HALF))


def _share_out(x: Tensor, coded: Coded) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid whose second axis splits the tokens until every processor is busy, and the arguments that describe it."""
    (batch, heads, length, _), steps = coded.shape, x.shape[2]
    lines = x.shape[1] // heads * steps
    programs = batch * heads * ceil_div(lines, _BLOCK_QUERIES)
    parts = ceil_div(_PROGRAMS_PER_PROCESSOR * gpu_info(x.device).processors, max(1, programs))
    span = max(1, ceil_div(length, parts * _BLOCK_TOKENS)) * _BLOCK_TOKENS
    blocks = {"BLOCK_TOKENS": _BLOCK_TOKENS, "BLOCK_QUERIES": _BLOCK_QUERIES, **coded.constants()}
    return (programs, ceil_div(length, span)), {"lines": lines, "steps": steps, "length": length, "span": span} | blocks


@dispatch(scores_reference)
def scores(queries: Tensor, keys: Coded, rotation: Rotation) -> Tensor:
    out = queries.new_empty(*queries.shape[:3], keys.shape[2], dtype=torch.float32)
    grid, sizes = _share_out(queries, keys)
    arguments = queries, queries.stride(), keys.arguments(), rotation.arguments(), rotation.scale
    launch(_scores_kernel, grid, out, *arguments, **sizes)
    return out


@dispatch(weighted_sum_reference)
def weighted_sum(weights: Tensor, values: Coded) -> Tensor:
    grid, sizes = _share_out(weights, values)
    parts = weights.new_empty(*weights.shape[:3], grid[1], values.shape[3], dtype=torch.float32)
    launch(_weighted_sum_kernel, grid, parts, weights, weights.stride(), values.arguments(), **sizes)
    return parts.sum(3)
