"""The gated delta rule in PyTorch, a chunk at a time, with autograd for its backward pass.

Chunks are cut from rows, and masks keep documents apart inside them. So no shape depends on the documents.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.delta_rule import CHUNK, EPS


def delta_rule_reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor | None, normalize: bool
) -> Tensor:
    """`positions` `[B, S]` is each token's place in its document, or None if every row is one."""
    (batch, length), dtype = v.shape[:2], v.dtype
    if positions is None:
        positions = torch.arange(length, device=v.device).expand(batch, length)
    q, k, v, g, beta = _prepared(q, k, v, g, beta, normalize)
    with torch.autocast(v.device.type, enabled=False):
        out = _scan(*map(_in_chunks, (q, k, v, g[..., None], beta[..., None], positions[..., None, None])))
    return out.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length].to(dtype).contiguous()


def delta_rule_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize: bool) -> Tensor:
    """For one token of each row. It changes `state`, which is float32 `[B, heads, K, V]`."""
    dtype, operands = v.dtype, _prepared(q, k, v, g[..., None], beta[..., None], normalize)
    q, k, v, g, beta = (x.transpose(1, 2) for x in operands)
    with torch.autocast(v.device.type, enabled=False):
        state.mul_(g.exp())
        state.addcmul_(k.mT, beta * (v - k @ state))
        return (q @ state).transpose(1, 2).to(dtype)


def _prepared(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize: bool) -> tuple[Tensor, ...]:
    """In at least float32, with q scaled, and a q and a k for each head."""
    q, k, v, g, beta = (x.to(torch.promote_types(v.dtype, torch.float32)) for x in (q, k, v, g, beta))
    if normalize:
        q, k = (x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q * q.shape[-1] ** -0.5, k))
    return q, k, v, g, beta


def _in_chunks(x: Tensor) -> Tensor:
    """`[B, S, heads, D]` as `[chunks, B, heads, tokens, D]`."""
    size = min(CHUNK, x.shape[1])
    padded = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % size))
    return padded.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()


def _scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, positions: Tensor) -> Tensor:
    i = torch.arange(q.shape[-2], device=q.device)[:, None]
    lag = i - i.T
    # What is left at token i of what token j wrote, and of the state that entered the chunk. Each span has a sum of its
    # own: a difference of running sums would lose digits, and depend on the document before.
    decay = g.where(lag > 0, 0).cumsum(-2).exp().where((lag >= 0) & (lag <= positions), 0)
    state_decay = g.cumsum(-2).exp().where(i < positions, 0)

    # Each token's update depends on the earlier ones: (I + tril(beta * decay * k @ k.T, -1)) @ updates = beta * errors.
    overlaps, betas = beta * decay * (k @ k.mT), beta.where(lag == 0, 0)
    solved = torch.linalg.solve_triangular(overlaps, betas, upper=False, unitriangular=True)
    scores = decay * (q @ k.mT)
    if len(q) == 1:
        return scores @ (solved @ v)

    state, outs = q.new_zeros(*q.shape[1:3], k.shape[-1], v.shape[-1]), []
    readers, writers = (q * state_decay, k * state_decay), k.mT * decay[..., -1:, :]
    for queries, keys, values, written, solve, score, kept in zip(
        *readers, v, writers, solved, scores, state_decay[..., -1:, :], strict=True
    ):
        updates = solve @ (values - keys @ state)
        outs.append(queries @ state + score @ updates)
        state = kept * state + written @ updates
    return torch.stack(outs)
