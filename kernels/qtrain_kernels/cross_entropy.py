"""Cross entropy for each row of `[M, N]` logits, which it overwrites with the gradient of that row's loss.

    loss[m]      = logsumexp(logits[m]) - logits[m, targets[m]]
    logits[m, n] = softmax(logits[m])[n] - (n == targets[m])

A row whose target is `IGNORED` has zero loss and gradient. Any other target outside `[0, N)` gives a NaN loss,
which needs no wait for the device and cannot pass for a real one.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.runtime import Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import next_power_of_2

IGNORED = -100


def cross_entropy_reference(logits: Tensor, targets: Tensor) -> Tensor:
    ignored = targets == IGNORED
    column = targets.clamp(0, logits.shape[1] - 1)
    rows = torch.arange(len(logits), device=logits.device)

    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    losses = torch.where(column == targets, -log_probabilities[rows, column], torch.nan)
    grad = log_probabilities.exp_()
    grad[rows, column] -= 1
    logits.copy_(grad.masked_fill_(ignored[:, None], 0))
    return losses.masked_fill_(ignored, 0)


@jit
def _cross_entropy_kernel(
    logits_ptr: Pointer,
    targets_ptr: Pointer,
    losses_ptr: Pointer,
    N: tl.constexpr,
    IGNORED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64)
    logits_ptr += m * N
    target = tl.load(targets_ptr + m)
    picked = tl.load(logits_ptr + target, mask=(target >= 0) & (target < N), other=float("nan")).to(tl.float32)

    largest, total = -float("inf"), 0.0
    for first_n in range(0, N, BLOCK_N):
        n = first_n + tl.arange(0, BLOCK_N)
        logits = tl.load(logits_ptr + n, mask=n < N, other=-float("inf"), eviction_policy="evict_last").to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest))
        largest = new_largest
    log_total = tl.log(total)  # kept apart from `largest`, beside which it would lose digits
    tl.store(losses_ptr + m, tl.where(target == IGNORED, 0.0, log_total - (picked - largest)))

    for done in range(0, N, BLOCK_N):  # from the row's end, which the cache is likeliest to hold still
        n = (N - 1) // BLOCK_N * BLOCK_N - done + tl.arange(0, BLOCK_N)
        logits = tl.load(logits_ptr + n, mask=n < N, other=0.0, eviction_policy="evict_first").to(tl.float32)
        grad = tl.exp(logits - largest - log_total) - tl.where(n == target, 1.0, 0.0)
        tl.store(logits_ptr + n, tl.where(target == IGNORED, 0.0, grad), mask=n < N, eviction_policy="evict_first")


@dispatch(cross_entropy_reference)
def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    assert logits.is_contiguous(), "a copy would receive the gradient"
    M, N = logits.shape
    losses = logits.new_empty(M, dtype=torch.float32)
    tiles = {"BLOCK_N": min(next_power_of_2(N), 16384), "num_warps": 16}
    launch(_cross_entropy_kernel, (M,), logits, targets.contiguous(), losses, N, IGNORED=IGNORED, **tiles)
    return losses
