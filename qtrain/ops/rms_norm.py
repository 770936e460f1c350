"""RMSNorm together with the residual addition before it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qtrain.layers.frozen import compute_dtype_of
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward


class Norm(NamedTuple):
    weight: Tensor  # frozen
    eps: float


def add_and_norm(x: Tensor, addend: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return `norm(x + addend)` and the residual, `x + addend`.

    Carry on from the second result, even with no addend: its gradient is then added inside the kernel.
    """
    return _AddAndNorm.apply(x, addend, *norm, compute_dtype_of(x))


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        normed, residual, inv_rms = rms_norm(x.flatten(0, -2), _rows(addend), weight, eps, dtype)
        ctx.save_for_backward(residual, weight, inv_rms)
        ctx.set_materialize_grads(False)
        return normed.view(x.shape), residual.view(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_normed: Tensor | None, grad_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = grad_residual
        if grad_normed is not None:
            residual, weight, inv_rms = ctx.saved_tensors
            grad = rms_norm_backward(grad_normed.flatten(0, -2), _rows(grad_residual), residual, weight, inv_rms)
            grad = grad.view(grad_normed.shape)
        return grad, grad if ctx.needs_input_grad[1] else None, None, None, None, None


def _rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten(0, -2)
