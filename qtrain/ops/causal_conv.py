"""The short convolution of hybrid models: depthwise, causal, and inside each document."""

from typing import Any

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.first_order import first_order
from qtrain.ops.documents import Documents
from qtrain_kernels import causal_conv as kernels


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents, activation: str | None) -> Tensor:
    """x is `[B, S, C]` and `weight` is `[C, W]`, whose last column takes the current token."""
    if activation not in (None, "silu", "swish"):
        raise QtrainError(f"a causal convolution takes SiLU or no activation, not {activation!r}")
    if x.ndim != 3 or weight.shape[:-1] != x.shape[2:]:
        raise QtrainError(f"cannot convolve {list(x.shape)} with {list(weight.shape)}: expected [B, S, C] and [C, W]")
    is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    convolve = kernels.causal_conv_reference if is_trained else _FrozenConv.apply
    return convolve(x, weight, bias, documents.positions(x), activation is not None)


class _FrozenConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.positions, ctx.silu = positions, silu
        return kernels.causal_conv(x, weight, bias, positions, silu)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        return kernels.causal_conv_backward(grad, x, weight, bias, ctx.positions, ctx.silu), None, None, None, None
