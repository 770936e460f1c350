"""Cross entropy for each row of `[M, N]` logits, which it overwrites with the gradient of that row's loss.

    z            = transform(logits)
    loss[m]      = logsumexp(z[m]) - z[m, targets[m]]
    logits[m, n] = (softmax(z[m])[n] - (n == targets[m])) * transform'(logits[m, n])

A row whose target is `IGNORED` has zero loss and gradient. Any other target outside `[0, N)` gives a NaN loss,
which needs no wait for the device and cannot pass for a real one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.runtime import Block, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import next_power_of_2

IGNORED = -100


class LogitTransform(NamedTuple):
    """What a model does to its head's output: a scale, and then a soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return self.cap * (logits * (self.scale / self.cap)).tanh()
        return logits if self.scale == 1 else self.scale * logits


def cross_entropy_reference(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    ignored = targets == IGNORED
    column = targets.clamp(0, logits.shape[1] - 1)
    rows = torch.arange(len(logits), device=logits.device)

    transformed = transform(logits.float())
    log_probabilities = transformed.log_softmax(-1)
    losses = torch.where(column == targets, -log_probabilities[rows, column], torch.nan)
    grad = log_probabilities.exp_()
    grad[rows, column] -= 1
    if transform.cap is not None:
        grad *= transformed.div_(transform.cap).square_().neg_().add_(1)
    if transform.scale != 1:
        grad *= transform.scale
    logits.copy_(grad.masked_fill_(ignored[:, None], 0))
    return losses.masked_fill_(ignored, 0)


@jit
def _tanh(x: Block) -> Block:
    """The exponential cannot overflow. Near 0, where `1 - decay` cancels, the series takes over."""
    decay, square = tl.exp2(tl.abs(x) * -2.8853900817779268), x * x  # exp(-2 |x|)
    magnitude = (1 - decay) / (1 + decay)
    series = x * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(tl.abs(x) < 0.125, series, tl.where(x < 0, -magnitude, magnitude))


@jit
def _transform(logits: Block, SCALE: tl.constexpr, CAP: tl.constexpr) -> Block:
    """Return the value and the slope."""
    if CAP is None:
        value, slope = logits * SCALE, SCALE
    else:
        tanh = _tanh(logits * (SCALE / CAP))
        value, slope = CAP * tanh, SCALE * (1 - tanh * tanh)
    return value, slope


@jit
def _cross_entropy_kernel(
    logits_ptr: Pointer,
    targets_ptr: Pointer,
    losses_ptr: Pointer,
    N: tl.constexpr,
    IGNORED: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64)
    logits_ptr += m * N
    target = tl.load(targets_ptr + m)
    picked = tl.load(logits_ptr + target, mask=(target >= 0) & (target < N), other=float("nan")).to(tl.float32)
    picked, _ = _transform(picked, SCALE, CAP)

    largest, total = -float("inf"), 0.0
    for first_n in range(0, N, BLOCK_N):
        n = first_n + tl.arange(0, BLOCK_N)
        logits = tl.load(logits_ptr + n, mask=n < N, other=-float("inf"), eviction_policy="evict_last").to(tl.float32)
        if SCALE != 1 or CAP is not None:
            logits = tl.where(n < N, _transform(logits, SCALE, CAP)[0], -float("inf"))
        new_largest = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest))
        largest = new_largest
    log_total = tl.log(total)  # kept apart from `largest`, beside which it would lose digits
    tl.store(losses_ptr + m, tl.where(target == IGNORED, 0.0, log_total - (picked - largest)))

    for done in range(0, N, BLOCK_N):  # from the row's end, which the cache is likeliest to hold still
        n = (N - 1) // BLOCK_N * BLOCK_N - done + tl.arange(0, BLOCK_N)
        logits = tl.load(logits_ptr + n, mask=n < N, other=0.0, eviction_policy="evict_first").to(tl.float32)
        logits, slope = _transform(logits, SCALE, CAP)
        grad = (tl.exp(logits - largest - log_total) - tl.where(n == target, 1.0, 0.0)) * slope
        tl.store(logits_ptr + n, tl.where(target == IGNORED, 0.0, grad), mask=n < N, eviction_policy="evict_first")


@dispatch(cross_entropy_reference)
def cross_entropy(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    assert logits.is_contiguous(), "a copy would receive the gradient"
    M, N = logits.shape
    losses = logits.new_empty(M, dtype=torch.float32)
    tiles = {"BLOCK_N": min(next_power_of_2(N), 16384), "num_warps": 16}
    launch(_cross_entropy_kernel, (M,), logits, targets.contiguous(), losses, N, IGNORED, *transform, **tiles)
    return losses
