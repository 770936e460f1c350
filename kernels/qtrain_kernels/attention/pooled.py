"""One new token of each row attends to keys that lie anywhere in a pool, so that rows can share those of a prompt.

    q        [rows, 1, heads, D]                     contiguous, as are the others
    keys     [slots, key heads, D]
    values   [slots, key heads, Dv]
    slots    int32 [rows, columns]                   where each row's tokens are
    firsts   int32 [rows]                            each row's first column
    last     int32 []                                the new tokens' column; on the device, so that a graph serves all

A program takes queries that share a head of keys, so that a row reads its keys once for them all.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.attention.tiles import LOG2_E, logits_of, tilings_for
from qtrain_kernels.runtime import Index, Pointer, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2

_QUERIES = 16  # the fewest that tensor cores take
_TILE_BYTES = 2**14


def pooled_attention_reference(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    firsts: Tensor,
    last: Tensor,
    window: int | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """The queries that share a head of keys pass for its tokens, so no key is repeated."""
    k, v = (x.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2) for x in (keys, values))
    grouped, shape = q.view(len(q), keys.shape[1], -1, q.shape[3]), (*q.shape[:3], -1)
    columns = torch.arange(slots.shape[1], device=q.device)
    is_seen = (firsts[:, None] <= columns) & (columns <= last) & (last - columns < (window or len(columns)))
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(grouped, k, v, is_seen[:, None, None], scale=scale).reshape(shape)

    logits = grouped.float() @ k.float().mT * scale
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    logits = logits.masked_fill(~is_seen[:, None, None], -torch.inf)
    total = logits.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(keys.shape[1], -1, 1))
    return ((logits - total).exp() @ v.float()).view(shape).to(q.dtype)


@jit
def _pooled_attention_kernel(
    out_ptr: Pointer,
    q_ptr: Pointer,
    keys_ptr: Pointer,
    values_ptr: Pointer,
    slots_ptr: Pointer,
    firsts_ptr: Pointer,
    last_ptr: Pointer,
    sinks_ptr: Pointer,
    columns: Index,
    window: Index,
    scale: Index,
    softcap: Index,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    d, dv = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_DV)[None, :]
    head, is_head = (row * KEY_HEADS + key_head) * GROUP + m[:, None], m[:, None] < GROUP
    q = tl.load(q_ptr + head * D + d, mask=is_head & (d < D), other=0.0)
    start, end = tl.load(firsts_ptr + row), tl.load(last_ptr) + 1
    if window is not None:
        start = tl.maximum(start, end - window)

    highest = tl.full((BLOCK_M,), -1e30, tl.float32)  # the sink, as in forward.py
    if sinks_ptr is not None:
        highest = tl.maximum(highest, tl.load(sinks_ptr + key_head * GROUP + m, mask=m < GROUP, other=0.0) * LOG2_E)
    total, out = tl.full((BLOCK_M,), 1.0, tl.float32), tl.zeros((BLOCK_M, BLOCK_DV), tl.float32)
    for first_n in tl.range(start, end, BLOCK_N):
        n = first_n + tl.arange(0, BLOCK_N)
        slot = tl.load(slots_ptr + row * columns + n, mask=n < end, other=0)
        place, is_seen = slot[:, None].to(tl.int64) * KEY_HEADS + key_head, n[:, None] < end
        k = tl.load(keys_ptr + place * D + d, mask=is_seen & (d < D), other=0.0)
        logits, _ = logits_of(q, k, scale, softcap)
        logits = tl.where(n[None, :] < end, logits, -float("inf"))
        higher = tl.maximum(highest, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - higher[:, None]), tl.exp2(highest - higher)
        highest, total = higher, total * decay + tl.sum(weights, 1)
        v = tl.load(values_ptr + place * DV + dv, mask=is_seen & (dv < DV), other=0.0)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
    tl.store(out_ptr + head * DV + dv, out * (1 / total)[:, None], mask=is_head & (dv < DV))


@dispatch(pooled_attention_reference)
def pooled_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    firsts: Tensor,
    last: Tensor,
    window: int | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    if not tilings_for(q, values[None]):
        return pooled_attention_reference(q, keys, values, slots, firsts, last, window, sinks, scale, softcap)
    (rows, _, heads, size), (_, key_heads, value_size) = q.shape, values.shape
    widths = [max(16, next_power_of_2(each)) for each in (size, value_size)]
    out, group = q.new_empty(rows, 1, heads, value_size), heads // key_heads
    # Few programs hide too little of their loads' latency, unless each fetches further ahead.
    gpu = gpu_info(q.device)
    stages = 5 if gpu.is_hopper and rows * key_heads <= 2 * gpu.processors else 3
    launch(
        _pooled_attention_kernel,
        (rows, key_heads, ceil_div(group, _QUERIES)),
        *(out, q, keys, values, slots, firsts, last, sinks, slots.shape[1], window, scale, softcap),
        KEY_HEADS=key_heads,
        GROUP=group,
        D=size,
        DV=value_size,
        BLOCK_D=widths[0],
        BLOCK_DV=widths[1],
        BLOCK_M=_QUERIES,
        BLOCK_N=min(64, _TILE_BYTES // (max(widths) * q.element_size())),
        num_stages=stages,
    )
    return out
