"""RMSNorm together with the residual addition before it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qtrain.fused.stock import family_of
from qtrain.layers.frozen import compute_dtype_of
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward


def add_and_norm(
    norm: nn.Module, x: Tensor, addend: Tensor | None = None, spare_columns: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `norm(x + addend)` and `x + addend`. Ask for `spare_columns` if projections will read the first.

    Carry the residual on from the second result, even with no addend: its gradient is then added inside the kernel.
    """
    if not is_plain_norm(norm):
        residual = x if addend is None else x + addend
        return norm(residual), residual
    return _AddAndNorm.apply(x, addend, norm.weight, norm.variance_epsilon, compute_dtype_of(x), spare_columns)


def is_plain_norm(norm: nn.Module) -> bool:
    """False for a norm that is being trained, that PEFT has wrapped, or that is not transformers' own."""
    return family_of(norm, "RMSNorm") is not None and not norm.weight.requires_grad


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, spare_columns: bool
    ) -> tuple[Tensor, Tensor]:
        normed, residual, inv_rms = rms_norm(x.flatten(0, -2), _rows(addend), weight, eps, dtype, spare_columns)
        ctx.save_for_backward(residual, weight, inv_rms)
        ctx.set_materialize_grads(False)
        ctx.spare_columns = spare_columns and addend is not None  # the addend's own projection reads the gradient
        return normed.view(x.shape), residual.view(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_normed: Tensor | None, grad_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = grad_residual
        if grad_normed is not None:
            residual, weight, inv_rms = ctx.saved_tensors
            grad = rms_norm_backward(
                grad_normed.flatten(0, -2), _rows(grad_residual), residual, weight, inv_rms, ctx.spare_columns
            )
            grad = grad.view(grad_normed.shape)
        return grad, grad if ctx.needs_input_grad[1] else None, None, None, None, None


def _rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten(0, -2)
