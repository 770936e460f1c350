"""Projections that share an input (q/k/v, gate/up, or one alone) as one product, with a hand-written backward."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qtrain.formats.base import Format, Weight, decode_transposed
from qtrain.fused.lora import StackedLora, Term
from qtrain.fused.members import adapters_of, base_of, obstacle_to_fusing
from qtrain.layers.linear import stored_weight
from qtrain.layers.product import compute_dtype_of
from qtrain_kernels.swiglu import swiglu, swiglu_backward


def project(x: Tensor, members: Sequence[nn.Module], gated: bool = False) -> Tensor:
    """The members' outputs, side by side. If `gated`, `x` holds gate and up values and SwiGLU comes first."""
    if any(obstacle_to_fusing(member) for member in members):
        if gated:
            gate, up = x.chunk(2, dim=-1)
            x = F.silu(gate) * up
        return torch.cat([member(x) for member in members], dim=-1)

    dtype = compute_dtype_of(x)
    bases = [base_of(member) for member in members]
    weights = [stored_weight(base) for base in bases]
    terms, factors = _lora_terms(members)
    group = _Group([weight.format for weight in weights], terms, gated)
    stored = [tensor for weight in weights for tensor in weight.tensors]
    out = _Projection.apply(group, x.flatten(0, -2).to(dtype), _joint_bias(bases, x, dtype), *factors, *stored)
    return out.unflatten(0, x.shape[:-1])


def _lora_terms(members: Sequence[nn.Module]) -> tuple[list[Term], list[Tensor]]:
    terms, factors, first_output, first_rank = [], [], 0, 0
    for member in members:
        outputs = slice(first_output, first_output + base_of(member).out_features)
        for adapter in adapters_of(member):
            ranks = slice(first_rank, first_rank + len(adapter.A))
            terms.append(Term(outputs, ranks, adapter.scale, adapter.dropout))
            factors += [adapter.A, adapter.B]
            first_rank = ranks.stop
        first_output = outputs.stop
    return terms, factors


def _joint_bias(bases: Sequence[nn.Linear], x: Tensor, dtype: torch.dtype) -> Tensor | None:
    if all(base.bias is None for base in bases):
        return None
    return torch.cat([x.new_zeros(base.out_features) if base.bias is None else base.bias for base in bases]).to(dtype)


class _Group(NamedTuple):
    formats: list[Format]
    terms: list[Term]
    gated: bool

    def decode(self, stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        tensors = iter(stored)
        weights = [Weight(form, list(itertools.islice(tensors, len(form.tensor_names)))) for form in self.formats]
        return decode_transposed(weights, dtype)


class _Projection(torch.autograd.Function):
    """`tensors` is the LoRA factors and then the stored weights. Of large tensors, only `source` is saved."""

    @staticmethod
    def forward(ctx: Any, group: _Group, source: Tensor, bias: Tensor | None, *tensors: Tensor) -> Tensor:
        factors, stored = tensors[: 2 * len(group.terms)], tensors[2 * len(group.terms) :]
        x = swiglu(source) if group.gated else source
        transposed = group.decode(stored, x.dtype)
        ctx.group = group
        if not group.terms:
            ctx.save_for_backward(source if group.gated else None, None, None, None, None, *stored)
            return F.linear(x, transposed.T, bias)

        lora = StackedLora.stack(group.terms, factors, transposed.shape[1], like=x)
        down = lora.down(x)
        ctx.save_for_backward(source, down, lora.A, lora.B, lora.seeds, *stored)
        # LoRA's term comes first. The large product then adds it to its float32 sums, which spares a pass over the
        # output and keeps a small update from rounding away against an already rounded result.
        return F.linear(down, lora.B, bias).addmm_(x, transposed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group: _Group = ctx.group
        source, down, A, B, seeds, *stored = ctx.saved_tensors
        _, source_needs_grad, bias_needs_grad = ctx.needs_input_grad[:3]
        lora = StackedLora(group.terms, A, B, seeds)
        grad_down = grad @ B if group.terms else grad

        x, grad_source = source, None
        if source_needs_grad:
            base = group.decode(stored, grad.dtype).T
            grad_source = lora.grad_x(grad_down, grad, base) if group.terms else grad @ base
            del base
            if group.gated:
                grad_source, x = swiglu_backward(grad_source, source)
        elif group.gated:
            x = swiglu(source)

        grad_factors = lora.grad_factors(x, down, grad, grad_down) if group.terms else []
        return None, grad_source, grad.sum(0) if bias_needs_grad else None, *grad_factors, *[None] * len(stored)
