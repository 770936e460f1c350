"""RMSNorm with a frozen weight, on its own. `lora_linear` and `gated_mlp` take theirs in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qtrain.layers.frozen import compute_dtype_of
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward


class Norm(NamedTuple):
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return _RmsNorm.apply(x.flatten(0, -2), *self, compute_dtype_of(x)).view(x.shape)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        normed, x, inv_rms = rms_norm(x, None, weight, eps, dtype)
        ctx.save_for_backward(x, weight, inv_rms)
        return normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rms_norm_backward(grad, None, *ctx.saved_tensors), None, None, None
