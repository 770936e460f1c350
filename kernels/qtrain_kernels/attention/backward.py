"""One kernel takes a tile of queries through their keys, and another a tile of keys through their queries.

Each computes the weights anew. That is two matmuls more than with atomic adds, but every sum has a fixed order.

The branch that masks a tile matters to more than the tiles that skip it. Where Triton sees one matmul feed another, it
gives each warp 16 whole rows, so that eight warps compute a tile of 64 twice over. It does not look through a branch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qtrain_kernels.attention.reference import attention_backward_reference
from qtrain_kernels.attention.tiles import (
    LOG2_E,
    Tiling,
    head_sizes,
    load_tile,
    logits_of,
    source,
    store_tile,
    tilings_for,
)
from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div


@jit
def _attention_grad_q_kernel(
    grad_q_ptr: Pointer,
    delta_ptr: Pointer,
    grads: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    outs: Pointer,
    first_keys_ptr: Pointer,
    log_sum_exp_ptr: Pointer,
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
    places = tl.program_id(0).to(tl.int64) * length + m
    log_sum_exp = tl.load(log_sum_exp_ptr + places, mask=m < length, other=0.0) * LOG2_E

    grad = load_tile(grads, row, head, first_m, length, BLOCK_M, DV, BLOCK_DV)
    out = load_tile(outs, row, head, first_m, length, BLOCK_M, DV, BLOCK_DV)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(delta_ptr + places, delta, mask=m < length)

    q = load_tile(queries, row, head, first_m, length, BLOCK_M, D, BLOCK_D)
    grad_q = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    start, end = earliest // BLOCK_N * BLOCK_N, tl.minimum(first_m + BLOCK_M, length)
    tl.assume(start < end)  # as in the forward pass
    for first_n in tl.range(start, end, BLOCK_N, num_stages=STAGES):
        k = load_tile(keys, row, head // GROUP, first_n, length, BLOCK_N, D, BLOCK_D)
        v = load_tile(values, row, head // GROUP, first_n, length, BLOCK_N, DV, BLOCK_DV)
        logits, slope = logits_of(q, k, scale, softcap)
        grad_weights = tl.dot(grad, tl.trans(v), input_precision="ieee")
        grad_logits = tl.exp2(logits - log_sum_exp[:, None]) * (grad_weights - delta[:, None]) * slope
        if (first_n < latest) | (first_n + BLOCK_N > first_m):
            n = first_n + tl.arange(0, BLOCK_N)[None, :]
            grad_logits = tl.where((first_keys[:, None] <= n) & (n <= m[:, None]), grad_logits, 0.0)
        grad_q = tl.dot(grad_logits.to(k.dtype), k, grad_q, input_precision="ieee")
    store_tile(grad_q_ptr, grad_q * scale, row, head, m, length, HEADS, D)


@jit
def _attention_grad_kv_kernel(
    delta_ptr: Pointer,
    grad_k_ptr: Pointer,
    grad_v_ptr: Pointer,
    grads: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    query_ends_ptr: Pointer,
    log_sum_exp_ptr: Pointer,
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
    """Either gradient may be None. Its tiles of weights have a row for each key."""
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    row, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    first_n = tl.program_id(1) * BLOCK_N
    n = first_n + tl.arange(0, BLOCK_N)
    query_ends = tl.load(query_ends_ptr + row.to(tl.int64) * length + tl.minimum(n, length - 1))
    earliest, latest = tl.min(query_ends), tl.max(query_ends)
    k = load_tile(keys, row, key_head, first_n, length, BLOCK_N, D, BLOCK_D)
    if grad_k_ptr is not None:
        v = load_tile(values, row, key_head, first_n, length, BLOCK_N, DV, BLOCK_DV)

    grad_k, grad_v = tl.zeros((BLOCK_N, BLOCK_D), tl.float32), tl.zeros((BLOCK_N, BLOCK_DV), tl.float32)
    steps = tl.maximum(tl.cdiv(latest - first_n, BLOCK_M) * GROUP, 1)  # likewise, but Triton 3.6 would lose an `assume`
    for step in tl.range(steps, num_stages=STAGES):
        first_m, head = first_n + step // GROUP * BLOCK_M, key_head * GROUP + step % GROUP
        m = first_m + tl.arange(0, BLOCK_M)
        places = (row * HEADS + head).to(tl.int64) * length + m
        q = load_tile(queries, row, head, first_m, length, BLOCK_M, D, BLOCK_D)
        grad = load_tile(grads, row, head, first_m, length, BLOCK_M, DV, BLOCK_DV)
        log_sum_exp = tl.load(log_sum_exp_ptr + places, mask=m < length, other=0.0)
        logits, slope = logits_of(k, q, scale, softcap)
        weights = tl.exp2(logits - log_sum_exp[None, :] * LOG2_E)
        grad_logits = weights * slope
        if grad_k_ptr is not None:
            delta = tl.load(delta_ptr + places, mask=m < length, other=0.0)
            grad_logits *= tl.dot(v, tl.trans(grad), input_precision="ieee") - delta[None, :]
        if (first_m < first_n + BLOCK_N) | (first_m + BLOCK_M > earliest):
            is_seen = (n[:, None] <= m[None, :]) & (m[None, :] < query_ends[:, None])
            weights, grad_logits = tl.where(is_seen, weights, 0.0), tl.where(is_seen, grad_logits, 0.0)
        if grad_v_ptr is not None:
            grad_v = tl.dot(weights.to(q.dtype), grad, grad_v, input_precision="ieee")
        if grad_k_ptr is not None:
            grad_k = tl.dot(grad_logits.to(q.dtype), q, grad_k, input_precision="ieee")

    if grad_k_ptr is not None:
        store_tile(grad_k_ptr, grad_k * scale, row, key_head, n, length, KEY_HEADS, D)
    if grad_v_ptr is not None:
        store_tile(grad_v_ptr, grad_v, row, key_head, n, length, KEY_HEADS, DV)


@dispatch(attention_backward_reference)
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor,
    out: Tensor,
    log_sum_exp: Tensor,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not (tilings := tilings_for(q, v)):
        return attention_backward_reference(grad, q, k, v, first_keys, out, log_sum_exp, scale, softcap)
    batch, length, heads, _ = q.shape
    grad_q, grad_k, grad_v, delta = (x.new_empty(x.shape) for x in (q, k, v, log_sum_exp))
    shared, sizes = (log_sum_exp, length, scale, softcap), head_sizes(q, v)

    def sources(tiling: Tiling) -> list[Any]:
        return [*(source(x, tiling.queries) for x in (grad, q)), *(source(x, tiling.keys) for x in (k, v))]

    tiling = tilings.grad_q
    grid = batch * heads, ceil_div(length, tiling.queries)
    tensors = delta, *sources(tiling), source(out, tiling.queries), first_keys
    launch(_attention_grad_q_kernel, grid, grad_q, *tensors, *shared, **sizes, **tiling.options())

    # For each key, the first later query that does not see it.
    places = torch.arange(length, dtype=torch.int32, device=q.device).repeat(batch, 1)
    query_ends = torch.searchsorted(first_keys, places, right=True, out_int32=True)

    def launch_over_keys(tiling: Tiling, grad_k: Tensor | None, grad_v: Tensor | None) -> None:
        grid = batch * k.shape[2], ceil_div(length, tiling.keys)
        tensors = grad_k, grad_v, *sources(tiling), query_ends
        launch(_attention_grad_kv_kernel, grid, delta, *tensors, *shared, **sizes, **tiling.options())

    launch_over_keys(tilings.grad_k, grad_k, None if tilings.grad_v else grad_v)
    if tilings.grad_v:
        launch_over_keys(tilings.grad_v, None, grad_v)
    return grad_q, grad_k, grad_v, delta
