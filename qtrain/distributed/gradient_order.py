"""Gives DeepSpeed the gradients in one order on every rank.

ZeRO-1 and ZeRO-2 fill their buckets as gradients arrive, and sum the ranks' buckets without asking what is in them. Our
order would depend on the batch: one rank may replay a graph, or take an MLP in tiles, while another does not.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qtrain.distributed.units import is_sharded


def gate_of(module: nn.Module) -> Tensor | None:
    """Call it before the module, and add the result, a zero, to that one's output. None if no order is needed."""
    if not (dist.is_initialized() and "deepspeed" in sys.modules and torch.is_grad_enabled()):
        return None
    weights = [weight for weight in module.parameters() if _is_bucketed(weight)]
    return _Gate.apply(*weights) if weights else None


def _is_bucketed(weight: Tensor) -> bool:
    hooks = (weight._post_accumulate_grad_hooks or {}).values()
    is_hooked = any((getattr(hook, "__module__", None) or "").startswith("deepspeed.") for hook in hooks)
    return is_hooked and weight.requires_grad and not is_sharded(weight)


class _Gate(torch.autograd.Function):
    """A weight gets its gradient once all its readers have run. This one was made first, and so runs last."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
