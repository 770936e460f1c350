"""The sum of the tokens' losses, a chunk of tokens at a time, so that the logits never exist all at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qtrain.first_order import first_order
from qtrain.formats.base import Weight, decode_transposed
from qtrain_kernels.cross_entropy import LogitTransform

__all__ = ["ChunkedLoss", "LogitTransform"]


class ChunkedLoss(torch.autograd.Function):
    """Through a frozen head. Each chunk's gradient is taken while its logits are at hand, and only scaled later."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Weight,
        chunk: int,
        needs_grad: bool,
        losses_of: Callable[[Tensor, slice], Tensor],
        scratch: Tensor | None,
    ) -> Tensor:
        """`losses_of` overwrites the logits of those rows with their gradient. They go in `scratch`, if they fit."""
        transposed = decode_transposed([weight], hidden.dtype)
        grad_hidden = hidden.new_empty(hidden.shape) if needs_grad else None
        total = hidden.new_zeros((), dtype=torch.float32)
        size = min(chunk, len(hidden)) * transposed.shape[1] * hidden.itemsize
        if scratch is None or len(scratch) < size or scratch.device != hidden.device:
            scratch = hidden.new_empty(size, dtype=torch.uint8)
        space = scratch[:size].view(hidden.dtype).view(-1, transposed.shape[1])
        for first in range(0, len(hidden), chunk):
            rows = slice(first, first + chunk)
            logits = torch.mm(hidden[rows], transposed, out=space[: len(hidden) - first])
            total += losses_of(logits, rows).sum()
            if grad_hidden is not None:
                torch.mm(logits, transposed.T, out=grad_hidden[rows])
        ctx.save_for_backward(grad_hidden)
        return total

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        # As a vector, the float32 factor is not first rounded to 16 bits, where a loss scale would overflow.
        return torch.mul(grad_hidden, grad[None], out=torch.empty_like(grad_hidden)), *[None] * 5
