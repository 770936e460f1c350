"""RMSNorm together with the residual addition before it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qtrain.fused.stock import family_of
from qtrain.layers.frozen import compute_dtype_of
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward


def add_and_norm(
    norm: nn.Module, x: Tensor, branch: Tensor | None = None, margin: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `norm(x + branch)` and `x + branch`. Ask for a `margin` if projections will read the first.

    Carry the residual on from the second result, even with no branch: its gradient is then added inside the kernel.
    """
    if not is_plain_norm(norm):
        stream = x if branch is None else x + branch
        return norm(stream), stream
    return _AddAndNorm.apply(x, branch, norm.weight, norm.variance_epsilon, compute_dtype_of(x), margin)


def is_plain_norm(norm: nn.Module) -> bool:
    """False for a norm that is being trained, that PEFT has wrapped, or that is not transformers' own."""
    return family_of(norm, "RMSNorm") is not None and not norm.weight.requires_grad


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, margin: bool
    ) -> tuple[Tensor, Tensor]:
        normed, stream, inv_rms = rms_norm(x.flatten(0, -2), _rows(branch), weight, eps, dtype, margin)
        ctx.save_for_backward(stream, weight, inv_rms)
        ctx.set_materialize_grads(False)
        ctx.margin = margin and branch is not None  # the branch's own projection reads the gradient
        return normed.view(x.shape), stream.view(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_normed: Tensor | None, grad_stream: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = grad_stream
        if grad_normed is not None:
            stream, weight, inv_rms = ctx.saved_tensors
            grad = rms_norm_backward(
                grad_normed.flatten(0, -2), _rows(grad_stream), stream, weight, inv_rms, ctx.margin
            )
            grad = grad.view(grad_normed.shape)
        return grad, grad if ctx.needs_input_grad[1] else None, None, None, None, None


def _rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten(0, -2)
