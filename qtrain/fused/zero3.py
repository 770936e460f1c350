"""What fused blocks need from DeepSpeed's ZeRO-3. Without it, none of this has any effect."""

from typing import Any

import torch
from torch import nn


def gather_as_one_unit(module: nn.Module) -> None:
    """Make it a leaf: fused code reads its children's weights without running the hooks that would fetch them."""
    if not getattr(module, "_z3_leaf", False):
        module._z3_leaf = True  # type: ignore[assignment]
        module.register_forward_pre_hook(_ask_for_input_gradient)


def is_zero3_sharded(module: nn.Module) -> bool:
    return hasattr(module, "ds_id")


def _ask_for_input_gradient(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A leaf's gradients are reduced once its input has one. If the input needs none, as above a frozen embedding,
    DeepSpeed reduces them before they have been computed."""
    if is_zero3_sharded(module) and args and torch.is_grad_enabled() and not args[0].requires_grad:
        return args[0].detach().requires_grad_(), *args[1:]
    return None
