"""A norm, a group of projections, and for the MLP SwiGLU and one more, as one function with 8-bit matmuls.

Codes cannot pass between autograd functions, so whatever makes them and whatever multiplies them is in this one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qtrain.layers.frozen import compute_dtype_of
from qtrain.layers.matmul.eight_bit import OutlierState
from qtrain.layers.matmul.side_stream import on_side_stream
from qtrain.ops.group import LinearGroup
from qtrain.ops.lora import Operand, StackedLora
from qtrain.ops.rms_norm import add_and_norm, is_plain_norm
from qtrain_kernels.eight_bit.matmul import matmul
from qtrain_kernels.eight_bit.norm import norm_and_quantize
from qtrain_kernels.eight_bit.quantize import Rotated, Scheme, quantize
from qtrain_kernels.eight_bit.swiglu import swiglu_and_quantize, swiglu_backward_and_quantize
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward
from qtrain_kernels.swiglu import swiglu, swiglu_backward


def project_in_8_bits(
    x: Tensor,
    groups: Sequence[tuple[Sequence[nn.Module], OutlierState]],
    codes: torch.dtype,
    norm: Any = None,
    addend: Tensor | None = None,
    backward_only: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the last group's output, and `x + addend` as `add_and_norm` does."""
    if norm is not None and not is_plain_norm(norm):
        normed, residual = add_and_norm(norm, x, addend)
        return project_in_8_bits(normed, groups, codes, backward_only=backward_only)[0], residual

    dtype, matmuls = compute_dtype_of(x), []
    tensors: list[Tensor] = []
    for linears, calibration in groups:
        group, own = LinearGroup.read(linears, x, dtype)
        matmuls.append(_Matmul(group, calibration, codes, dtype, slice(len(tensors), len(tensors) + len(own))))
        tensors += own

    rows = x.flatten(0, -2)
    if norm is None:
        out, _ = _Block.apply(matmuls, backward_only, 0.0, rows.to(dtype), None, None, *tensors)
        return out.unflatten(0, x.shape[:-1]), x
    addend = None if addend is None else addend.flatten(0, -2)
    out, residual = _Block.apply(matmuls, backward_only, norm.variance_epsilon, rows, addend, norm.weight, *tensors)
    return out.unflatten(0, x.shape[:-1]), residual.view(x.shape)


class _Matmul(NamedTuple):
    """One group's matmul, in both directions."""

    group: LinearGroup
    calibration: OutlierState
    codes: torch.dtype
    dtype: torch.dtype
    tensors: slice  # its part of the block's

    def scheme(self, device: torch.device, sample: Callable[[], Tensor]) -> Scheme:
        return self.calibration.input_scheme(self.codes, self.group.formats[0].in_features, device, sample)

    def forward(
        self, x: Operand, tensors: Sequence[Tensor], scheme: Scheme, backward_only: bool
    ) -> tuple[Tensor, list[Any]]:
        """Return the output, and what `backward` needs. Given `x` in 16 bits, LoRA reads it in 16."""
        group = self.group
        bias, factors, stored = group.split(tensors[self.tensors])
        weight = None if backward_only else self._start_weight(stored, x.device, scheme, backward=False)
        low_rank = None
        saved: list[Any] = [None] * 8
        if group.slices:
            lora = StackedLora.stack(group.slices, factors, group.out_features, self.dtype)
            low_rank = lora.shrink(x), lora.B
            forms = (None, x.codes, x.scales, x.outliers) if isinstance(x, Rotated) else (x, None, None, None)
            saved = [*forms, low_rank[0], lora.A, lora.B, lora.seeds]

        if weight is None:
            rows = x.codes if isinstance(x, Rotated) else x
            return rows.new_zeros((), dtype=self.dtype).expand(len(rows), group.out_features), [*saved, *stored]
        rotated = x if isinstance(x, Rotated) else quantize(x, scheme)
        return matmul(rotated, weight(), self.dtype, low_rank, bias), [*saved, *stored]

    def backward(
        self, grad: Operand, saved: Sequence[Any], scheme: Scheme, x_needs_grad: bool, bias_needs_grad: bool
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """Return the gradients of `x` and of the tensors."""
        group = self.group
        x, codes, scales, outliers, shrunk, A, B, seeds, *stored = saved
        weight = self._start_weight(stored, grad.device, Scheme(self.codes), backward=True) if x_needs_grad else None
        lora, grad_factors, grad_x = StackedLora(group.slices, A, B, seeds), [], None
        if group.slices:
            grad_shrunk, grad_Bs = lora.grad_shrunk_and_Bs(shrunk, grad)
            grad_A = lora.grad_A(Rotated(codes, scales, outliers, scheme) if x is None else x, grad_shrunk)
            grad_factors = lora.grad_factors(grad_A, grad_Bs)

        if weight is not None:
            rotated = grad if isinstance(grad, Rotated) else quantize(grad, Scheme(self.codes))
            low_rank = (grad_shrunk, A.T) if group.slices and not group.has_dropout else None
            grad_x = matmul(rotated, weight(), self.dtype, low_rank)
            if group.has_dropout:
                lora.add_masked_grad_x(grad_x, grad_shrunk)
        grad_bias = grad.sum(0) if bias_needs_grad and isinstance(grad, Tensor) else None
        return grad_x, [grad_bias, *grad_factors, *[None] * len(stored)]

    def _start_weight(
        self, stored: Sequence[Tensor], device: torch.device, scheme: Scheme, backward: bool
    ) -> Callable[[], Rotated]:
        weights = self.group.weights(stored, device)
        return on_side_stream(
            device, lambda: self.calibration.quantize_weight(weights, stored, scheme, self.dtype, backward)
        )


class _Block(torch.autograd.Function):
    """The norm's and SwiGLU's results exist only as codes, unless dropout has to mask single values of them."""

    @staticmethod
    def forward(
        ctx: Any,
        matmuls: Sequence[_Matmul],
        backward_only: bool,
        eps: float,
        x: Tensor,
        addend: Tensor | None,
        norm_weight: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        first, last = matmuls[0], matmuls[-1]
        source: Operand = x
        residual = inv_rms = gate_up = None
        if norm_weight is None:
            ctx.schemes = [first.scheme(x.device, lambda: x)]
        else:
            arguments = (x, addend, norm_weight, eps, first.dtype)
            ctx.schemes = [scheme := first.scheme(x.device, lambda: rms_norm(*arguments)[0])]
            has_dropout = first.group.has_dropout
            source, residual, inv_rms = rms_norm(*arguments) if has_dropout else norm_and_quantize(*arguments, scheme)
        out, saved = first.forward(source, tensors, ctx.schemes[0], backward_only and last is first)
        ctx.first_count = len(saved)

        if last is not first:
            gate_up = out
            ctx.schemes.append(scheme := last.scheme(x.device, functools.partial(swiglu, gate_up)))
            source = swiglu(gate_up) if last.group.has_dropout else swiglu_and_quantize(gate_up, scheme)
            out, saved_by_last = last.forward(source, tensors, scheme, backward_only)
            saved += saved_by_last

        ctx.matmuls = matmuls
        ctx.save_for_backward(residual, norm_weight, inv_rms, gate_up, *saved)
        ctx.set_materialize_grads(False)
        return out, None if residual is None else residual.view_as(residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any, grad_residual: Tensor | None) -> tuple[Tensor | None, ...]:
        x_needs_grad, addend_needs_grad, _, *needs_grad = ctx.needs_input_grad[3:]
        first, last = ctx.matmuls[0], ctx.matmuls[-1]
        residual, norm_weight, inv_rms, gate_up, *saved = ctx.saved_tensors
        saved_by_first, saved_by_last = saved[: ctx.first_count], saved[ctx.first_count :]

        last_grads: list[Tensor | None] = []
        if last is not first:
            grad, last_grads = last.backward(grad, saved_by_last, ctx.schemes[1], True, needs_grad[last.tensors.start])
            if needs_grad[0]:  # a bias sums its gradient in 16 bits
                grad = swiglu_backward(grad, gate_up)[0]
            else:
                grad = swiglu_backward_and_quantize(grad, gate_up, Scheme(first.codes))

        input_needs_grad = x_needs_grad or addend_needs_grad
        grad, first_grads = first.backward(grad, saved_by_first, ctx.schemes[0], input_needs_grad, needs_grad[0])
        if input_needs_grad and norm_weight is not None:
            grad = rms_norm_backward(grad, grad_residual, residual, norm_weight, inv_rms)
        return None, None, None, grad, grad if addend_needs_grad else None, None, *first_grads, *last_grads
