"""RMSNorm with a frozen weight, on its own. `lora_linear` and `gated_mlp` take theirs in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtrain.first_order import first_order
from qtrain.layers.frozen import compute_dtype_of
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward


class Norm(NamedTuple):
    """`(offset + weight) * x * inv_rms`, or with no weight `x * inv_rms`. The result is dense in x's memory order."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return _RmsNorm.apply(x, self, dtype or compute_dtype_of(x))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        weight, eps, offset = ctx.norm = norm
        normed, x, inv_rms = rms_norm(x, None, weight, eps, dtype, offset=offset)
        ctx.save_for_backward(x, inv_rms)
        return normed

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x, inv_rms), (weight, _, offset) = ctx.saved_tensors, ctx.norm
        return rms_norm_backward(grad, None, x, weight, inv_rms, offset=offset), None, None
