"""Lays out the operands as fla's kernels want them, and takes their gradients back, in one launch each way.

Those kernels read dense tensors, with q and k already normalized, and g as a running sum inside each chunk, in base 2.
They return the gradients of q and k once for each value head.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.delta_rule import CHUNK, EPS, Chunks
from qtrain_kernels.runtime import Block, Index, Pointer, constant, jit, launch, tl
from qtrain_kernels.sizes import next_power_of_2, with_dense_rows

_CHUNK, _EPS, _LOG2_E = constant(CHUNK), constant(EPS), constant(1.4426950408889634)


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


@jit
def _tokens(cu_seqlens_ptr: Pointer, indices_ptr: Pointer) -> Block:
    """This program's tokens in the flattened batch, and which of them its document has."""
    document, chunk = tl.load(indices_ptr + 2 * tl.program_id(0)), tl.load(indices_ptr + 2 * tl.program_id(0) + 1)
    t = tl.load(cu_seqlens_ptr + document) + chunk * _CHUNK + tl.arange(0, _CHUNK)
    return t.to(tl.int64), t < tl.load(cu_seqlens_ptr + document + 1)


@jit
def _load_head(source: Block, t: Block, inside: Block, head: Index, D: tl.constexpr, BLOCK_D: tl.constexpr) -> Block:
    pointer, token_stride, head_stride = source
    d = tl.arange(0, BLOCK_D)[None, :]
    offset = t[:, None] * token_stride + head.to(tl.int64) * head_stride + d
    return tl.load(pointer + offset, mask=inside[:, None] & (d < D), other=0.0)


@jit
def _store_rows(pointer: Pointer, rows: Block, inside: Block, x: Block, D: tl.constexpr) -> None:
    d = tl.arange(0, x.shape[1])[None, :]
    tl.store(pointer + rows[:, None] * D + d, x, mask=inside[:, None] & (d < D))


@jit
def _lay_out_kernel(
    cu_seqlens_ptr: Pointer,
    indices_ptr: Pointer,
    sources: Block,
    outputs: Block,
    inv_norms_ptr: Pointer,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    t, inside = _tokens(cu_seqlens_ptr, indices_ptr)
    key_head = tl.program_id(1)
    rows = t * KEY_HEADS + key_head
    for i in tl.static_range(2):  # q, k
        x = _load_head(sources[i], t, inside, key_head, K, BLOCK_K).to(tl.float32)
        if inv_norms_ptr is not None:
            inv_norm = tl.rsqrt(tl.sum(x * x, axis=1) + _EPS)
            tl.store(inv_norms_ptr + 2 * rows + i, inv_norm, mask=inside)
            x *= inv_norm[:, None]
        _store_rows(outputs[i], rows, inside, x, K)

    for member in range(GROUP):
        head, row = key_head * GROUP + member, rows * GROUP + member
        _store_rows(outputs[2], row, inside, _load_head(sources[2], t, inside, head, V, BLOCK_V), V)
        g = _load_head(sources[3], t, inside, head, 1, 1).to(tl.float32)
        _store_rows(outputs[3], row, inside, tl.cumsum(g, axis=0) * _LOG2_E, 1)
        _store_rows(outputs[4], row, inside, _load_head(sources[4], t, inside, head, 1, 1), 1)


@jit
def _lay_out_backward_kernel(
    cu_seqlens_ptr: Pointer,
    indices_ptr: Pointer,
    grad_ptrs: Block,
    unit_ptrs: Block,
    outputs: Block,
    inv_norms_ptr: Pointer,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    t, inside = _tokens(cu_seqlens_ptr, indices_ptr)
    key_head = tl.program_id(1)
    rows = t * KEY_HEADS + key_head
    for i in tl.static_range(2):  # q, k
        grad = tl.zeros((_CHUNK, BLOCK_K), tl.float32)
        for member in tl.static_range(GROUP):
            grad += _load_head((grad_ptrs[i], GROUP * K, K), rows, inside, tl.cast(member, tl.int32), K, BLOCK_K)
        if inv_norms_ptr is not None:
            unit = _load_head((unit_ptrs[i], KEY_HEADS * K, K), t, inside, key_head, K, BLOCK_K).to(tl.float32)
            inv_norm = tl.load(inv_norms_ptr + 2 * rows + i, mask=inside, other=0.0)
            grad = (grad - unit * tl.sum(grad * unit, axis=1, keep_dims=True)) * inv_norm[:, None]
        _store_rows(outputs[i], rows, inside, grad, K)

    for member in range(GROUP):  # fla's gradient is that of the running sum in base e
        grad_sum = tl.load(grad_ptrs[2] + rows * GROUP + member, mask=inside, other=0.0)
        tl.store(outputs[2] + rows * GROUP + member, tl.cumsum(grad_sum, axis=0, reverse=True), mask=inside)


def lay_out(given: Operands, chunks: Chunks, normalize: bool) -> tuple[Operands, Tensor | None]:
    """Return the operands, and if they are normalized, the inverse lengths of q and k."""
    q, k, v, g, beta = given
    (key_heads, K), (heads, V) = q.shape[2:], v.shape[2:]
    by_token = [with_dense_rows(x.flatten(0, 1)) for x in (q, k, v)] + [g.flatten(0, 1), beta.flatten(0, 1)]
    sources = tuple((x, *x.stride()[:2]) for x in by_token)
    outputs = *(v.new_empty(x.shape) for x in (q, k, v)), *(v.new_empty(g.shape, dtype=torch.float32) for _ in range(2))
    inv_norms = v.new_empty(*q.shape[:3], 2, dtype=torch.float32) if normalize else None
    sizes = key_heads, heads // key_heads, K, V, next_power_of_2(K), next_power_of_2(V)
    tensors = chunks.cu_seqlens, chunks.indices, sources, outputs, inv_norms
    launch(_lay_out_kernel, (len(chunks.indices), key_heads), *tensors, *sizes, num_warps=8)
    return Operands(*outputs), inv_norms


def lay_out_backward(grads: Operands, operands: Operands, inv_norms: Tensor | None, chunks: Chunks) -> Operands:
    """From fla's gradients to those of what `lay_out` was given."""
    key_heads, K = operands.q.shape[2:]
    q, k, g = outputs = torch.empty_like(operands.q), torch.empty_like(operands.k), torch.empty_like(operands.g)
    tensors = chunks.cu_seqlens, chunks.indices, (grads.q, grads.k, grads.g), (operands.q, operands.k), outputs
    sizes = key_heads, g.shape[2] // key_heads, K, next_power_of_2(K)
    launch(_lay_out_backward_kernel, (len(chunks.indices), key_heads), *tensors, inv_norms, *sizes, num_warps=8)
    return Operands(q, k, grads.v, g, grads.beta)
