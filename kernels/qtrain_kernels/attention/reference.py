"""Attention in PyTorch, a stretch of queries at a time, so that its memory too is linear in the length."""

from collections.abc import Iterator

import torch
from torch import Tensor

_STRETCH = 256


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp."""
    out = q.new_empty(*q.shape[:3], v.shape[3])
    q, k, v = (_grouped(x, k.shape[2]) for x in (q, k, v))
    log_sum_exp = q.new_empty(q.shape[:-1])
    for rows, logits, is_seen in _stretches(q, k, first_keys, scale, softcap):
        logits = logits.where(is_seen, -torch.inf)
        total = logits.logsumexp(-1)
        if sinks is not None:
            total = total.logaddexp(sinks.view(*q.shape[1:3], 1))
        log_sum_exp[..., rows] = total
        out[:, rows] = _ungrouped((logits - total[..., None]).exp() @ v[..., : rows.stop, :])
    return out, log_sum_exp.flatten(1, 2)


def attention_backward_reference(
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
    """The gradients of q, k and v; and `delta`, each query's `grad @ out`, shaped as the log-sum-exp."""
    dtype = q.dtype
    grad, q, k, v, out = (_grouped(x, k.shape[2]) for x in (grad, q, k, v, out))
    delta = (grad * out).sum(-1, keepdim=True)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
    for rows, logits, is_seen in _stretches(q, k, first_keys, scale, softcap):
        weights = (logits - log_sum_exp.view_as(delta)[..., rows, :]).exp().where(is_seen, 0)
        grad_scores = weights * (grad[..., rows, :] @ v[..., : rows.stop, :].mT - delta[..., rows, :]) * scale
        if softcap is not None:
            grad_scores *= 1 - (logits / softcap) ** 2
        grad_q[..., rows, :] = grad_scores @ k[..., : rows.stop, :]
        grad_k[..., : rows.stop, :] += (grad_scores.mT @ q[..., rows, :]).sum(2, keepdim=True)
        grad_v[..., : rows.stop, :] += (weights.mT @ grad[..., rows, :]).sum(2, keepdim=True)
    grad_q, grad_k, grad_v = (_ungrouped(x).to(dtype) for x in (grad_q, grad_k, grad_v))
    return grad_q, grad_k, grad_v, delta.reshape_as(log_sum_exp)


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    """As `[B, key heads, heads for each, S, D]`, in at least float32."""
    return x.transpose(1, 2).unflatten(1, (key_heads, -1)).to(torch.promote_types(x.dtype, torch.float32))


def _ungrouped(x: Tensor) -> Tensor:
    return x.flatten(1, 2).transpose(1, 2)


def _stretches(
    q: Tensor, k: Tensor, first_keys: Tensor, scale: float, softcap: float | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some queries, their logits for every key up to the last of them, and which of those keys each one sees."""
    positions = torch.arange(first_keys.shape[1], device=q.device)
    for first in range(0, len(positions), _STRETCH):
        rows = slice(first, first + _STRETCH)
        logits, keys = q[..., rows, :] @ k[..., : rows.stop, :].mT * scale, positions[: rows.stop]
        if softcap is not None:
            logits = softcap * (logits / softcap).tanh()
        yield rows, logits, (first_keys[:, None, None, rows, None] <= keys) & (keys <= positions[rows, None])
