"""A group of projections as one product in the model's dtype, with a hand-written backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qtrain.formats.base import decode_transposed
from qtrain.fused.branch import beside
from qtrain.fused.group import Group
from qtrain.fused.lora import StackedLora
from qtrain.fused.members import obstacle_to_fusing
from qtrain.layers.product import compute_dtype_of
from qtrain_kernels.swiglu import swiglu, swiglu_backward
from qtrain_kernels.swiglu_lora import HIGHEST_RANK, swiglu_and_down, swiglu_and_down_backward

# With more, LoRA's products fill the GPU themselves, and a decode beside them slows both.
_MOST_TOKENS_BESIDE = 2048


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
        ctx.group, ctx.gated = group, gated
        transposed = None if backward_only else _start_decoding(group, stored, source, _spare_rows(group))
        if group.terms:
            lora = StackedLora.stack(group.terms, factors, group.out_features, source.dtype)
            if gated and _fits_in_swiglu(group):
                x, down = swiglu_and_down(source, lora.A)
            else:
                down = lora.down(x := swiglu(source) if gated else source)
            ctx.save_for_backward(source, down, lora.A, lora.B, lora.seeds, *stored)
        else:
            x = swiglu(source) if gated else source
            ctx.save_for_backward(source if gated else None, None, None, None, None, *stored)

        if transposed is None:
            return x.new_zeros(()).expand(len(x), group.out_features)
        return (
            _adapted_product(x, transposed(), down, lora.B, bias) if group.terms else F.linear(x, transposed().T, bias)
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group: Group = ctx.group
        source, down, A, B, seeds, *stored = ctx.saved_tensors
        source_needs_grad, bias_needs_grad = ctx.needs_input_grad[3:5]
        transposed = _start_decoding(group, stored, grad) if source_needs_grad else None
        grad_source, grad_factors = None, []
        if group.terms:
            lora = StackedLora(group.terms, A, B, seeds)
            grad_down, grad_Bs = lora.grad_down_and_Bs(down, grad)
            if transposed is None:
                grad_A = lora.grad_A(swiglu(source) if ctx.gated else source, grad_down)
            elif not ctx.gated:
                grad_A, grad_source = lora.grad_A(source, grad_down), lora.grad_x(grad_down, grad, transposed().T)
            elif _fits_in_swiglu(group):
                grad_source, grad_A = swiglu_and_down_backward(grad @ transposed().T, grad_down, source, A)
            else:
                grad_source, x = swiglu_backward(lora.grad_x(grad_down, grad, transposed().T), source)
                grad_A = lora.grad_A(x, grad_down)
            grad_factors = lora.grad_factors(grad_A, grad_Bs)
        elif transposed is not None:
            grad_x = grad @ transposed().T
            grad_source = swiglu_backward(grad_x, source)[0] if ctx.gated else grad_x

        grad_bias = grad.sum(0) if bias_needs_grad else None
        return None, None, None, grad_source, grad_bias, *grad_factors, *[None] * len(stored)


def _start_decoding(group: Group, stored: Sequence[Tensor], like: Tensor, spare_rows: int = 0) -> Callable[[], Tensor]:
    decode = partial(decode_transposed, group.weights(stored), like.dtype, spare_rows)
    return beside(like.device, decode) if len(like) <= _MOST_TOKENS_BESIDE else decode


def _fits_in_swiglu(group: Group) -> bool:
    return not group.has_dropout and group.rank <= HIGHEST_RANK


def _spare_rows(group: Group) -> int:
    """Where the output is wider than the input, LoRA's term becomes part of the large product: copying the input
    beside `down` costs less than writing the output twice."""
    K = group.formats[0].in_features
    if not group.terms or group.out_features <= K:
        return 0
    return group.rank + -(K + group.rank) % 64  # cuBLAS is 5% slower on a ragged sum


def _adapted_product(x: Tensor, transposed: Tensor, down: Tensor, B: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ W.T + down @ B.T + bias`. Either way LoRA's term joins the float32 sums: a small update would round away
    against a result that was already rounded."""
    if not len(spare := transposed[x.shape[1] :]):
        return F.linear(down, B, bias).addmm_(x, transposed)
    margin = (0, len(spare) - B.shape[1])
    spare.copy_(F.pad(B, margin).T)
    return F.linear(torch.cat([x, F.pad(down, margin)], dim=1), transposed.T, bias)
