"""A group of projections as one matmul in the model's dtype, with a hand-written backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qtrain.fused.lora_modules import why_not_fused
from qtrain.layers.frozen import compute_dtype_of
from qtrain.layers.matmul.choice import start_matmul
from qtrain.ops.group import LinearGroup
from qtrain.ops.lora import StackedLora
from qtrain_kernels.lora.swiglu import HIGHEST_RANK, swiglu_and_shrink, swiglu_and_shrink_backward
from qtrain_kernels.swiglu import swiglu, swiglu_backward


def project(
    x: Tensor,
    linears: Sequence[nn.Module],
    gated: bool = False,
    backward_only: bool = False,
    codes: torch.dtype | None = None,
) -> Tensor:
    """The linears' outputs, side by side.

    If `gated`, `x` holds gate and up values and SwiGLU comes first. If `backward_only`, the result's values will not
    be read, so the large matmul is left out. With `codes`, QuIP# weights are multiplied in those 8 bits.
    """
    if any(why_not_fused(linear) for linear in linears):
        if gated:
            gate, up = x.chunk(2, dim=-1)
            x = F.silu(gate) * up
        x = x.contiguous()  # others' code may not expect a spare_columns
        return torch.cat([linear(x) for linear in linears], dim=-1)

    dtype = compute_dtype_of(x)
    group, tensors = LinearGroup.read(linears, x, dtype)
    out = _Projection.apply(group, gated, backward_only, codes, x.flatten(0, -2).to(dtype), *tensors)
    return out.unflatten(0, x.shape[:-1])


class _Projection(torch.autograd.Function):
    """Of large tensors, only `source` is saved."""

    @staticmethod
    def forward(
        ctx: Any,
        group: LinearGroup,
        gated: bool,
        backward_only: bool,
        codes: torch.dtype | None,
        source: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        bias, factors, stored = group.split(tensors)
        ctx.group, ctx.gated, ctx.codes = group, gated, codes
        base = None if backward_only else start_matmul(group, stored, source, codes, is_forward=True)
        if group.slices:
            lora = StackedLora.stack(group.slices, factors, group.out_features, source.dtype)
            if gated and _fits_in_swiglu(group):
                x, shrunk = swiglu_and_shrink(source, lora.A)
            else:
                shrunk = lora.shrink(x := swiglu(source) if gated else source)
            ctx.save_for_backward(source, shrunk, lora.A, lora.B, lora.seeds, *stored)
        else:
            x = swiglu(source) if gated else source
            ctx.save_for_backward(source if gated else None, None, None, None, None, *stored)

        if base is None:
            return x.new_zeros(()).expand(len(x), group.out_features)
        return base.matmul(x, (shrunk, lora.B) if group.slices else None, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group: LinearGroup = ctx.group
        source, shrunk, A, B, seeds, *stored = ctx.saved_tensors
        source_needs_grad, bias_needs_grad = ctx.needs_input_grad[4:6]
        base = start_matmul(group, stored, grad, ctx.codes, is_forward=False) if source_needs_grad else None
        grad_source, grad_factors = None, []
        if group.slices:
            lora = StackedLora(group.slices, A, B, seeds)
            grad_shrunk, grad_Bs = lora.grad_shrunk_and_Bs(shrunk, grad)
            if base is None:
                grad_A = lora.grad_A(swiglu(source) if ctx.gated else source, grad_shrunk)
            elif not ctx.gated:
                grad_A, grad_source = lora.grad_A(source, grad_shrunk), lora.grad_x(grad_shrunk, grad, base)
            elif _fits_in_swiglu(group):
                grad_source, grad_A = swiglu_and_shrink_backward(base.matmul(grad), grad_shrunk, source, A)
            else:
                grad_source, x = swiglu_backward(lora.grad_x(grad_shrunk, grad, base), source)
                grad_A = lora.grad_A(x, grad_shrunk)
            grad_factors = lora.grad_factors(grad_A, grad_Bs)
        elif base is not None:
            grad_x = base.matmul(grad)
            grad_source = swiglu_backward(grad_x, source)[0] if ctx.gated else grad_x

        grad_bias = grad.sum(0) if bias_needs_grad else None
        return None, None, None, None, grad_source, grad_bias, *grad_factors, *[None] * len(stored)


def _fits_in_swiglu(group: LinearGroup) -> bool:
    return not (group.has_dropout or group.one_token) and group.rank <= HIGHEST_RANK
