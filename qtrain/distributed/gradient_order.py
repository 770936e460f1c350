"""Gives DeepSpeed the gradients in one order on every rank.

ZeRO-1 and ZeRO-2 fill their buckets as gradients arrive, and sum the ranks' buckets without asking what is in them. Our
order would depend on the batch: one rank may replay a graph, or take an MLP in tiles, while another does not.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qtrain.distributed.units import is_sharded


def with_ordered_gradients(module: nn.Module, call: Callable[[], Any]) -> Any:
    """Return `call()`, a mapping of the module's outputs. Its weights' gradients are held until they all exist."""
    may_matter = dist.is_initialized() and "deepspeed" in sys.modules and torch.is_grad_enabled()
    if not (may_matter and (weights := list(filter(_is_bucketed, module.parameters())))):
        return call()
    gate, output = _Gate.apply(*weights), call()
    for name, value in list(output.items()):
        output[name] = tree_map_only(Tensor, lambda x: _Tied.apply(x, gate) if x.requires_grad else x, value)
    return output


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


class _Tied(torch.autograd.Function):
    """Brings the gate into the backward pass of any loss that reads this output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.zero = gate.detach()
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, ctx.zero
