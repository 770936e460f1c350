"""The norm after a gated delta rule: RMSNorm of each head, times the SiLU of a gate."""

from typing import Any

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.first_order import first_order
from qtrain_kernels.gated_norm import gated_norm, gated_norm_backward, gated_norm_reference


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x and `gate` are `[M, D]` or `[..., heads, D]`, and `weight` is `[D]`. The result has x's dtype."""
    if gate.shape != x.shape or weight.shape != x.shape[-1:]:
        shapes = f"a gate of {list(gate.shape)} and a weight of {list(weight.shape)}"
        raise QtrainError(f"cannot normalize {list(x.shape)} with {shapes}")
    return (gated_norm_reference if weight.requires_grad else _FrozenGatedNorm.apply)(x, gate, weight, eps)


class _FrozenGatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps = eps
        return gated_norm(x, gate, weight, eps)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        return *gated_norm_backward(grad, x, gate, weight, ctx.eps), None, None
