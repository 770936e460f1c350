"""A program takes a tile of one head's queries through the keys that they see, with a running softmax."""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.attention.reference import attention_reference
from qtrain_kernels.attention.tiles import LOG2_E, head_sizes, load_tile, logits_of, source, store_tile, tilings_for
from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div


@jit
def _attention_kernel(
    out_ptr: Pointer,
    log_sum_exp_ptr: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    first_keys_ptr: Pointer,
    sinks_ptr: Pointer,
    length: Index,
    scale: Index,
    softcap: Index,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first_m = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M  # the last see the most keys, so they go first
    m = first_m + tl.arange(0, BLOCK_M)
    first_keys = tl.load(first_keys_ptr + row.to(tl.int64) * length + tl.minimum(m, length - 1))
    earliest, latest = tl.min(first_keys), tl.max(first_keys)
    q = load_tile(queries, row, head, first_m, length, BLOCK_M, D, BLOCK_D)

    # The softmax starts with its sink. With none, it starts with one so low that any key wipes it out.
    highest = tl.full((BLOCK_M,), -1e30, tl.float32)
    if sinks_ptr is not None:
        highest = tl.maximum(highest, tl.load(sinks_ptr + head) * LOG2_E)
    total, out = tl.full((BLOCK_M,), 1.0, tl.float32), tl.zeros((BLOCK_M, BLOCK_DV), tl.float32)
    start, end = earliest // BLOCK_N * BLOCK_N, tl.minimum(first_m + BLOCK_M, length)
    tl.assume(start < end)  # in a loop that might not run, ptxas makes each of Hopper's matmuls wait for the last
    for first_n in tl.range(start, end, BLOCK_N, num_stages=STAGES):
        k = load_tile(keys, row, head // GROUP, first_n, length, BLOCK_N, D, BLOCK_D)
        logits, _ = logits_of(q, k, scale, softcap)
        if (first_n < latest) | (first_n + BLOCK_N > first_m):
            n = first_n + tl.arange(0, BLOCK_N)[None, :]
            logits = tl.where((first_keys[:, None] <= n) & (n <= m[:, None]), logits, -float("inf"))
        higher = tl.maximum(highest, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - higher[:, None]), tl.exp2(highest - higher)
        highest, total = higher, total * decay + tl.sum(weights, 1)
        v = load_tile(values, row, head // GROUP, first_n, length, BLOCK_N, DV, BLOCK_DV)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")

    store_tile(out_ptr, out * (1 / total)[:, None], row, head, m, length, HEADS, DV)
    log_sum_exp_ptr += tl.program_id(0).to(tl.int64) * length + m
    tl.store(log_sum_exp_ptr, (highest + tl.log2(total)) / LOG2_E, mask=m < length)


@dispatch(attention_reference)
def attention(
    q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    if not (tilings := tilings_for(q, v)):
        return attention_reference(q, k, v, first_keys, sinks, scale, softcap)
    (batch, length, heads, _), tiling = q.shape, tilings.forward
    out = q.new_empty(batch, length, heads, v.shape[3])
    log_sum_exp = q.new_empty(batch, heads, length, dtype=torch.float32)
    launch(
        _attention_kernel,
        (batch * heads, ceil_div(length, tiling.queries)),
        out,
        log_sum_exp,
        source(q, tiling.queries),
        source(k, tiling.keys),
        source(v, tiling.keys),
        first_keys,
        sinks,
        length,
        scale,
        softcap,
        **head_sizes(q, v),
        **tiling.options(),
    )
    return out, log_sum_exp
