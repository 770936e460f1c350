"""LoRA over a group of frozen linears, in 16 bits or 8, with an optional RMSNorm in front.

Codes cannot pass between autograd functions, so the norm that writes them and the matmuls that read them are one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qtrain.first_order import first_order
from qtrain.layers.matmul.base import Operand
from qtrain.ops.group import Backward, Forward, LinearGroup
from qtrain.ops.rms_norm import Norm
from qtrain_kernels.eight_bit.norm import norm_and_quantize
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward

Grads = list[Tensor | None]


@dataclass
class Linear:
    """What follows the norm. `needs_grad` and the gradients are those of its tensors."""

    group: LinearGroup

    def forward(self, x: Operand, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Any]]:
        return Forward(self.group, tensors, x)(x)

    def backward(
        self, grad: Operand, saved: list[Any], x_needs_grad: bool, needs_grad: Sequence[bool]
    ) -> tuple[Tensor | None, Grads]:
        linear = Backward(self.group, saved, grad, x_needs_grad)
        grads = linear.grads(linear.grad_A(), needs_grad[0])
        return linear.grad_x() if x_needs_grad else None, grads


def lora_linear(
    x: Tensor, group: LinearGroup, tensors: Sequence[Tensor], norm: Norm | None = None
) -> tuple[Tensor, Tensor]:
    """Return the linears' outputs side by side, and `x` as the residual.

    Carry on from that second result: the norm's backward kernel then adds in its gradient.
    """
    return run_block(Linear(group), x, None, norm, tensors)


def run_block(
    block: Linear, x: Tensor, addend: Tensor | None, norm: Norm | None, tensors: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return `block(norm(x + addend))` and `x + addend`. Only a norm takes an addend."""
    assert norm is None or (norm.weight is not None and not norm.offset), "only Llama's norm joins a block"
    rows = x.flatten(0, -2)
    if norm is None:
        out, _ = _NormAndBlock.apply(block, None, rows.to(block.group.dtype), None, None, *tensors)
        return out.unflatten(0, x.shape[:-1]), x
    addend = None if addend is None else addend.flatten(0, -2)
    out, residual = _NormAndBlock.apply(block, norm.eps, rows, addend, norm.weight, *tensors)
    return out.unflatten(0, x.shape[:-1]), residual.view(x.shape)


class _NormAndBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: Linear, eps: float, x: Tensor, addend: Tensor | None, weight: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        normed: Operand = x
        group, residual, inv_rms = block.group, None, None
        if weight is not None:
            arguments = (x, addend, weight, eps, group.dtype)
            if scheme := group.input_scheme(x.device, lambda: rms_norm(*arguments)[0]):
                normed, residual, inv_rms = norm_and_quantize(*arguments, scheme)
            else:
                normed, residual, inv_rms = rms_norm(*arguments, spare_columns=not group.is_8_bit)
        out, saved = block.forward(normed, tensors)

        ctx.block, ctx.has_addend = block, addend is not None
        ctx.save_for_backward(residual, weight, inv_rms, *saved)
        ctx.set_materialize_grads(False)
        return out, None if residual is None else residual.view_as(residual)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Any, grad_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        _, _, x_needs_grad, addend_needs_grad, _, *needs = ctx.needs_input_grad
        if grad is None:  # a hook has detached the output, and only the residual goes on
            return None, None, grad_residual, grad_residual if ctx.has_addend else None, None, *[None] * len(needs)
        residual, weight, inv_rms, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that the block can free each as soon as it is done with it
        grad, grads = ctx.block.backward(grad, saved, x_needs_grad or addend_needs_grad, needs)
        del saved
        if grad is not None and weight is not None:
            spare_columns = ctx.has_addend and not ctx.block.group.is_8_bit  # for the matmul that made the addend
            grad = rms_norm_backward(grad, grad_residual, residual, weight, inv_rms, spare_columns)
        return None, None, grad, grad if addend_needs_grad else None, None, *grads
