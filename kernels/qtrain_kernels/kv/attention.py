"""One decoding step's attention to coded keys and values, which builds neither them nor a row of scores.

    queries   [B, Hq, D]   after RoPE, any strides
    mask      bool [B, T]  or None; a row that sees nothing gives zeros
    exact                  tokens whose codes are passed over: each row's first, and the last S

Every warp takes its own tokens and keeps a running softmax over them, so warps never wait for each other's sums. A
second kernel merges their parts, in a fixed order, and attends to the exact tokens. Coded tokens are turned and
multiplied in float16, the codebook's own dtype, with sums in float32.
"""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.kv import lookup
from qtrain_kernels.kv.codes import Coded, gather_half
from qtrain_kernels.kv.decode import decode_reference
from qtrain_kernels.kv.lookup import key_order, look_up_tiles, value_order
from qtrain_kernels.kv.rotation import Rotation, cos_and_sin, turned
from qtrain_kernels.runtime import Block, Index, Pointer, constant, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2

# The best of a sweep on an H100.
_BLOCK_TOKENS = 32
_MOST_PREFETCHED_GROUPS = 32  # more codes in flight take shared memory from the cache that holds the codebooks
_WARPS = 8
_LOWEST = constant(-1e30)  # finite, so that a warp that has seen nothing computes no NaN


class Exact(NamedTuple):
    keys: Tensor  # [B, H, 1 + S, D] after RoPE, contiguous: the first token's, and then the last S tokens'
    values: Tensor
    first: Tensor  # int32 [B]: where the first token is, after any padding; T in a row that has only padding


def restore(coded: Tensor, exact: Tensor, first: Tensor) -> Tensor:
    """Write the exact keys or values over their decoded selves."""
    rows = torch.arange(len(coded), device=coded.device)
    coded[rows, :, first.clamp(max=coded.shape[2] - 1)] = exact[:, :, 0].to(coded.dtype)
    coded[:, :, coded.shape[2] - exact.shape[2] + 1 :] = exact[:, :, 1:]
    return coded


def attend_reference(
    queries: Tensor, keys: Coded, values: Coded, rotation: Rotation, exact: Exact, mask: Tensor | None, scale: float
) -> Tensor:
    k = restore(decode_reference(keys, torch.float32, rotation), exact.keys, exact.first)
    v = restore(decode_reference(values, torch.float32), exact.values, exact.first)
    grouped, mask = queries.float().unflatten(1, (k.shape[1], -1)), None if mask is None else mask[:, None, None]
    with torch.autocast(queries.device.type, enabled=False):
        out = torch.nn.functional.scaled_dot_product_attention(grouped, k, v, mask, scale=scale)
    return out.flatten(1, 2).to(queries.dtype)


@jit
def _is_visible(mask: Pointer, row: Index, token: Block, is_token: Block) -> Block:
    if mask is not None:
        mask_ptr, row_stride, token_stride = mask
        is_token &= tl.load(mask_ptr + row * row_stride + token * token_stride, mask=is_token, other=0) != 0
    return is_token


@jit
def _gather_tiles(
    keys: Pointer,
    values: Pointer,
    row: Index,
    head: Index,
    token: Block,
    length: Index,
    HALF: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> Block:
    """As `look_up_tiles`, for any head size and strides. Each half is in order, and padded."""
    SHAPE: tl.constexpr = (token.shape[0], token.shape[1], BLOCK_HALF)
    column = tl.reshape(token, (token.shape[0] * token.shape[1], 1))
    halves: Block = ()
    for index in tl.static_range(4):
        coded = keys if index < 2 else values
        half = gather_half(coded, row, head, column, column < length, index % 2, HALF, E, C, BLOCK_HALF)
        halves += (tl.reshape(half, SHAPE),)
    both = tl.permute(tl.join(halves[2], halves[3]), (0, 1, 3, 2))
    return halves[0], halves[1], tl.reshape(both, (token.shape[0], token.shape[1], 2 * BLOCK_HALF))


@jit
def _attend_to_codes_kernel(
    sums_ptr: Pointer,
    logs_ptr: Pointer,
    queries_ptr: Pointer,
    strides: Index,
    keys: Pointer,
    values: Pointer,
    rotation: Pointer,
    first_ptr: Pointer,
    mask: Pointer,
    scale: Index,
    length: Index,
    span: Index,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    ASSEMBLY: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (GROUP + BLOCK_QUERIES - 1) // BLOCK_QUERIES
    row, head, part = tl.program_id(0).to(tl.int64) // BLOCKS, tl.program_id(2).to(tl.int64), tl.program_id(1)
    query = tl.program_id(0) % BLOCKS * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)[None, None, :]
    warp = tl.arange(0, WARPS)[:, None, None]
    if ASSEMBLY is not None:
        pair, channel = key_order(HALF), value_order(HALF)[None, :, None]
    else:
        pair, place = tl.arange(0, BLOCK_HALF), tl.arange(0, 2 * BLOCK_HALF)[None, :, None]
        channel = tl.where(place % BLOCK_HALF < HALF, place // BLOCK_HALF * HALF + place % BLOCK_HALF, 2 * HALF)

    queries_ptr += row * strides[0] + (head * GROUP + query) * strides[1] + pair[None, :, None] * strides[2] + 0 * warp
    is_query = (query < GROUP) & (pair[None, :, None] < HALF)
    query_low = tl.load(queries_ptr, mask=is_query, other=0.0).to(tl.float16)
    query_high = tl.load(queries_ptr + HALF * strides[2], mask=is_query, other=0.0).to(tl.float16)
    first = tl.load(first_ptr + row)

    peak = tl.full((WARPS, 1, BLOCK_QUERIES), _LOWEST, tl.float32)
    total = tl.zeros((WARPS, 1, BLOCK_QUERIES), tl.float32)
    sums = tl.zeros((WARPS, 2 * BLOCK_HALF, BLOCK_QUERIES), tl.float32)
    for start in tl.range(part * span, tl.minimum((part + 1) * span, length), WARPS * BLOCK_TOKENS, num_stages=STAGES):
        token = start + warp * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[None, :, None]
        is_token = token < length
        if ASSEMBLY is not None:
            low, high, tile = look_up_tiles(keys, values, row, head, token, is_token, ASSEMBLY, HALF, E, C)
        else:
            low, high, tile = _gather_tiles(keys, values, row, head, token, length, HALF, E, C, BLOCK_HALF)
        cos, sin = cos_and_sin(rotation, row, token, is_token, pair[None, None, :], HALF)
        low, high = turned(low, high, cos.to(tl.float16), sin.to(tl.float16))
        scores = tl.dot(high, query_high, tl.dot(low, query_low)) * scale
        scores = tl.where(_is_visible(mask, row, token, is_token) & (token != first), scores, -float("inf"))

        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - higher), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(tl.permute(tile, (0, 2, 1)), weights.to(tl.float16), sums * decay)

    slot = (((row * HEADS + head) * GROUP + query) * tl.num_programs(1) + part) * WARPS + warp
    total = tl.maximum(total, 1.0)  # it is less only if nothing was seen
    tl.store(sums_ptr + slot * (2 * HALF) + channel, sums / total, mask=(query < GROUP) & (channel < 2 * HALF))
    tl.store(logs_ptr + slot, peak + tl.log2(total), mask=query < GROUP)


@jit
def _merged(state: Block, logs: Block, vectors: Block) -> Block:
    """Add vectors whose weights are `2 ** logs` to a running softmax."""
    peak, total, sums = state
    higher = tl.maximum(peak, tl.max(logs, 0))
    weights, decay = tl.where(logs > _LOWEST, tl.exp2(logs - higher), 0.0), tl.exp2(peak - higher)
    return higher, total * decay + tl.sum(weights, 0), sums * decay + tl.sum(weights[:, None] * vectors, 0)


@jit
def _merge_attention_kernel(
    out_ptr: Pointer,
    sums_ptr: Pointer,
    logs_ptr: Pointer,
    queries_ptr: Pointer,
    strides: Index,
    exact: Pointer,
    mask: Pointer,
    scale: Index,
    parts: Index,
    coded_length: Index,
    slots: Index,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    keys_ptr, values_ptr, first_ptr = exact
    row, query_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line, channel = row * tl.num_programs(1) + query_head, tl.arange(0, BLOCK_D)
    queries_ptr += row * strides[0] + query_head * strides[1] + channel * strides[2]
    query, first = tl.load(queries_ptr, mask=channel < D, other=0.0).to(tl.float32), tl.load(first_ptr + row)

    state = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    for start in tl.range(0, slots, BLOCK, num_stages=1):
        slot = start + tl.arange(0, BLOCK)
        token = tl.where(slot == 0, first, coded_length - 1 + slot)
        is_seen = _is_visible(mask, row, token, tl.where(slot == 0, token < coded_length, slot < slots))
        offsets, inside = (line // GROUP * slots + slot)[:, None] * D + channel, is_seen[:, None] & (channel < D)
        scores = tl.sum(tl.load(keys_ptr + offsets, mask=inside, other=0.0).to(tl.float32) * query, 1) * scale
        vectors = tl.load(values_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        state = _merged(state, tl.where(is_seen, scores, _LOWEST), vectors)
    for start in tl.range(0, parts, BLOCK, num_stages=1):
        part = start + tl.arange(0, BLOCK)
        index, inside = line * parts + part, (part < parts)[:, None] & (channel < D)
        vectors = tl.load(sums_ptr + index[:, None] * D + channel, mask=inside, other=0.0)
        state = _merged(state, tl.load(logs_ptr + index, mask=part < parts, other=_LOWEST), vectors)
    tl.store(out_ptr + line * D + channel, state[2] / tl.maximum(state[1], 1.0), mask=channel < D)


def _span(programs: int, steps: int, processors: int) -> int:
    """The steps for one program. A processor runs one at a time, and starting it costs about two steps."""
    spans = {ceil_div(steps, parts) for parts in range(1, min(steps, processors) + 1)} or {1}
    return min(spans, key=lambda span: ceil_div(programs * ceil_div(steps, span), processors) * (span + 2))


@dispatch(attend_reference)
def attend(
    queries: Tensor, keys: Coded, values: Coded, rotation: Rotation, exact: Exact, mask: Tensor | None, scale: float
) -> Tensor:
    if gpu_info(queries.device).capability < (8, 0):  # with no tensor cores, the tiles overflow shared memory
        warnings.warn("Before Ampere, each step decodes a layer's whole codebook cache, which is slower.", stacklevel=1)
        return attend_reference(queries, keys, values, rotation, exact, mask, scale)
    (batch, heads, length, head_size), slots = keys.shape, exact.keys.shape[2]
    group, length, scale = queries.shape[1] // heads, length - slots + 1, scale * math.log2(math.e)
    in_runs = lookup.has_runs(keys) and lookup.has_runs(values)
    warps, block_queries = _WARPS if in_runs else 2, min(16, max(4, next_power_of_2(group)))
    rows, step = batch * ceil_div(group, block_queries), warps * _BLOCK_TOKENS
    span = step * _span(rows * heads, ceil_div(length, step), gpu_info(queries.device).processors)
    parts = ceil_div(length, span)

    sums = queries.new_empty(*queries.shape[:2], parts * warps, head_size, dtype=torch.float32)
    shared = sums.new_empty(sums.shape[:3]), queries, queries.stride()
    masking = None if mask is None else (mask, *mask.stride())
    launch(
        _attend_to_codes_kernel,
        (rows, parts, heads),
        sums,
        *shared,
        *map(lookup.run_arguments if in_runs else Coded.arguments, (keys, values)),
        rotation.arguments(),
        exact.first,
        masking,
        scale * rotation.scale,
        length,
        span,
        GROUP=group,
        **keys.constants(),
        BLOCK_QUERIES=block_queries,
        BLOCK_TOKENS=_BLOCK_TOKENS,
        WARPS=warps,
        STAGES=2 if in_runs and keys.codebook.shape[1] <= _MOST_PREFETCHED_GROUPS else 1,
        ASSEMBLY=lookup.assembly(*keys.codebook.shape[1:]) if in_runs else None,
        num_warps=warps,
    )
    out = queries.new_empty(queries.shape)
    launch(
        _merge_attention_kernel,
        queries.shape[:2],
        out,
        sums,
        *shared,
        tuple(exact),
        masking,
        scale,
        parts * warps,
        length,
        slots,
        GROUP=group,
        D=head_size,
        BLOCK_D=next_power_of_2(head_size),
        BLOCK=64,
    )
    return out
