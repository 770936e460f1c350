"""A group of projections as one product in the model's dtype, with a hand-written backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qtrain.formats.base import decode_transposed
from qtrain.fused.group import Group
from qtrain.fused.lora import StackedLora
from qtrain.fused.members import obstacle_to_fusing
from qtrain.layers.product import compute_dtype_of
from qtrain_kernels.swiglu import swiglu, swiglu_backward


def project(x: Tensor, members: Sequence[nn.Module], gated: bool = False, backward_only: bool = False) -> Tensor:
    """The members' outputs, side by side.

    If `gated`, `x` holds gate and up values and SwiGLU comes first. If `backward_only`, the result's values will not
    be read, so the large product is left out.
    """
    if any(obstacle_to_fusing(member) for member in members):
        if gated:
            gate, up = x.chunk(2, dim=-1)
            x = F.silu(gate) * up
        return torch.cat([member(x) for member in members], dim=-1)

    dtype = compute_dtype_of(x)
    group, tensors = Group.read(members, x, dtype)
    out = _Projection.apply(group, gated, backward_only, x.flatten(0, -2).to(dtype), *tensors)
    return out.unflatten(0, x.shape[:-1])


class _Projection(torch.autograd.Function):
    """Of large tensors, only `source` is saved."""

    @staticmethod
    def forward(ctx: Any, group: Group, gated: bool, backward_only: bool, source: Tensor, *tensors: Tensor) -> Tensor:
        bias, factors, stored = group.split(tensors)
        x = swiglu(source) if gated else source
        ctx.group, ctx.gated = group, gated
        if group.terms:
            lora = StackedLora.stack(group.terms, factors, group.out_features, x.dtype)
            down = lora.down(x)
            ctx.save_for_backward(source, down, lora.A, lora.B, lora.seeds, *stored)
        else:
            ctx.save_for_backward(source if gated else None, None, None, None, None, *stored)
        if backward_only:
            return x.new_zeros(()).expand(len(x), group.out_features)

        transposed = decode_transposed(group.weights(stored), x.dtype)
        if not group.terms:
            return F.linear(x, transposed.T, bias)
        # LoRA's term comes first. The large product then adds it to its float32 sums, which spares a pass over the
        # output and keeps a small update from rounding away against an already rounded result.
        return F.linear(down, lora.B, bias).addmm_(x, transposed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group: Group = ctx.group
        source, down, A, B, seeds, *stored = ctx.saved_tensors
        source_needs_grad, bias_needs_grad = ctx.needs_input_grad[3:5]
        lora = StackedLora(group.terms, A, B, seeds)
        grad_down = lora.grad_down(grad) if group.terms else grad

        x, grad_source = source, None
        if source_needs_grad:
            base = decode_transposed(group.weights(stored), grad.dtype).T
            grad_source = lora.grad_x(grad_down, grad, base) if group.terms else grad @ base
            del base
            if ctx.gated:
                grad_source, x = swiglu_backward(grad_source, source)
        elif ctx.gated:
            x = swiglu(source)

        grad_factors = lora.grad_factors(x, down, grad, grad_down) if group.terms else []
        grad_bias = grad.sum(0) if bias_needs_grad else None
        return None, None, None, grad_source, grad_bias, *grad_factors, *[None] * len(stored)
