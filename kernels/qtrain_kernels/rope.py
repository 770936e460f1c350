"""Rotary position embedding, of queries and keys in one launch. Each pair of channels `(a, b)` becomes

    first = a * cos1 - b * sin1,        second = b * cos2 + a * sin2

    xs         [B, S, heads, D] if `heads_axis` is 2, [B, heads, S, D] if it is 1; any strides; only heads may differ
    cos, sin   [B or 1, S, T]
    outs       the shapes of xs, any strides

`xs` are q, or q and k, or q, k and v, which is only copied. `transpose=True` is the backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2

_TILE = 2048  # elements


class RopeLayout(NamedTuple):
    """The first `2 * pairs` channels are rotated, and the rest copied. The others say where pair `i` lies in the input,
    the output and the tables: "halves" is `(i, i + pairs)`, "adjacent" is `(2i, 2i + 1)` and "shared" is `(i, i)`."""

    pairs: int
    reads: Literal["halves", "adjacent"]
    writes: Literal["halves", "adjacent"]
    table: Literal["halves", "adjacent", "shared"]

    def fits(self, head_size: int, table_width: int) -> bool:
        return 0 < 2 * self.pairs <= head_size and (1 if self.table == "shared" else 2) * self.pairs <= table_width


def _pairs_of(x: Tensor, pairs: int, order: str) -> tuple[Tensor, Tensor]:
    if order == "adjacent":
        return x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return x[..., :pairs], x[..., :pairs] if order == "shared" else x[..., pairs : 2 * pairs]


def rope_reference(
    cos: Tensor,
    sin: Tensor,
    xs: Sequence[Tensor],
    outs: Sequence[Tensor],
    layout: RopeLayout,
    heads_axis: int,
    transpose: bool = False,
) -> None:
    pairs, reads, writes, table = layout
    (cos1, cos2), (sin1, sin2) = (_pairs_of(each.float().unsqueeze(heads_axis), pairs, table) for each in (cos, sin))
    if transpose:
        reads, writes, sin1, sin2 = writes, reads, -sin2, -sin1
    for x, out in zip(xs, outs, strict=True):
        out.copy_(x)
    for x, out in zip(xs[:2], outs[:2], strict=True):
        (a, b), (first, second) = _pairs_of(x.float(), pairs, reads), _pairs_of(out, pairs, writes)
        first.copy_(a * cos1 - b * sin1)
        second.copy_(b * cos2 + a * sin2)


@jit
def _load_pairs(
    rows_ptr: Pointer, stride: Index, inside: Block, PAIRS: tl.constexpr, ORDER: tl.constexpr, BLOCK: tl.constexpr
) -> Block:
    if ORDER == "adjacent":
        channel = tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(rows_ptr + channel * stride, mask=inside & (channel < 2 * PAIRS), other=0.0)
        a, b = tl.split(tl.reshape(both, (both.shape[0], BLOCK, 2)))
    else:
        pair = tl.arange(0, BLOCK)[None, :]
        a = tl.load(rows_ptr + pair * stride, mask=inside & (pair < PAIRS), other=0.0)
        b = a
        if ORDER == "halves":
            b = tl.load(rows_ptr + (pair + PAIRS) * stride, mask=inside & (pair < PAIRS), other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@jit
def _store_pairs(
    rows_ptr: Pointer, stride: Index, inside: Block, a: Block, b: Block, PAIRS: tl.constexpr, ORDER: tl.constexpr
) -> None:
    if ORDER == "adjacent":
        channel = tl.arange(0, 2 * a.shape[1])[None, :]
        tl.store(rows_ptr + channel * stride, tl.interleave(a, b), mask=inside & (channel < 2 * PAIRS))
    else:
        pair = tl.arange(0, a.shape[1])[None, :]
        tl.store(rows_ptr + pair * stride, a, mask=inside & (pair < PAIRS))
        tl.store(rows_ptr + (pair + PAIRS) * stride, b, mask=inside & (pair < PAIRS))


@jit
def _heads_at(
    ptr: Pointer, strides: Index, batch: Index, position: Index, head: Block, HEADS_AXIS: tl.constexpr
) -> Pointer:
    return ptr + batch * strides[0] + position * strides[3 - HEADS_AXIS] + head * strides[HEADS_AXIS]


@jit
def _rope_kernel(
    cos_ptr: Pointer,
    sin_ptr: Pointer,
    parts: Pointer,  # for each of the xs: itself, its strides, its out, and that one's strides
    table_rows: Index,
    table_width: Index,
    length: Index,
    HEADS: tl.constexpr,  # of each part
    HEADS_AXIS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    TABLE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes one tile: some heads of one token in one of the parts."""
    token, first_head = tl.program_id(0) // TILES, tl.program_id(0) % TILES * BLOCK_HEADS
    batch, position = (token // length).to(tl.int64), (token % length).to(tl.int64)
    table_row = tl.zeros((BLOCK_HEADS, 1), tl.int64) + (token % table_rows).to(tl.int64) * table_width

    for part in tl.static_range(len(parts)):
        if (first_head >= 0) & (first_head < HEADS[part]):
            head = (first_head + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
            inside = head < HEADS[part]
            x_ptr, x_strides, out_ptr, out_strides = parts[part]
            x_heads = _heads_at(x_ptr, x_strides, batch, position, head, HEADS_AXIS)
            out_heads = _heads_at(out_ptr, out_strides, batch, position, head, HEADS_AXIS)

            if part == 2 or 2 * PAIRS < D:
                channel = tl.arange(0, BLOCK_D)[None, :]
                is_copied = inside & (channel >= (0 if part == 2 else 2 * PAIRS)) & (channel < D)
                copied = tl.load(x_heads + channel * x_strides[3], mask=is_copied)
            if part < 2:
                a, b = _load_pairs(x_heads, x_strides[3], inside, PAIRS, READS, BLOCK_PAIRS)
                cos1, cos2 = _load_pairs(cos_ptr + table_row, 1, True, PAIRS, TABLE, BLOCK_PAIRS)
                sin1, sin2 = _load_pairs(sin_ptr + table_row, 1, True, PAIRS, TABLE, BLOCK_PAIRS)
                if TRANSPOSE:
                    sin1, sin2 = -sin2, -sin1
                _store_pairs(out_heads, out_strides[3], inside, a * cos1 - b * sin1, b * cos2 + a * sin2, PAIRS, WRITES)
            if part == 2 or 2 * PAIRS < D:  # stored last, or the other loads would wait for it
                tl.store(out_heads + channel * out_strides[3], copied, mask=is_copied)
        first_head -= (HEADS[part] + BLOCK_HEADS - 1) // BLOCK_HEADS * BLOCK_HEADS


@dispatch(rope_reference)
def rope(
    cos: Tensor,
    sin: Tensor,
    xs: Sequence[Tensor],
    outs: Sequence[Tensor],
    layout: RopeLayout,
    heads_axis: int,
    transpose: bool = False,
) -> None:
    pairs, reads, writes, table = layout
    if transpose:
        reads, writes = writes, reads
    shape, (table_batch, length, table_width) = xs[0].shape, cos.shape
    heads, block_d = tuple([x.shape[heads_axis] for x in xs]), next_power_of_2(shape[3])
    block_heads = min(max(1, _TILE // block_d), next_power_of_2(heads[0]))
    tiles = sum([ceil_div(count, block_heads) for count in heads])
    parts = tuple([(x, x.stride(), out, out.stride()) for x, out in zip(xs, outs, strict=True)])
    arguments = (cos.contiguous(), sin.contiguous(), parts, table_batch * length, table_width, length)
    constants = (heads, heads_axis, shape[3], pairs, reads, writes, table, transpose)
    tiling = (tiles, block_heads, next_power_of_2(pairs), block_d)
    launch(_rope_kernel, (shape[0] * length * tiles,), *arguments, *constants, *tiling, num_warps=2)
