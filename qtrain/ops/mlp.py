"""The gated MLP, `down(activation(gate(x)) * up(x))`, with LoRA on any of its linears, in 16 bits or 8.

In 16 bits the product is not saved, since the GLU's backward pass makes it again for nothing. In 8 its codes are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtrain.layers.matmul.base import Operand
from qtrain.ops.group import Backward, Forward, LinearGroup, Saved
from qtrain.ops.linear import Grads, Linear, run_block
from qtrain.ops.recompute import sparing_result
from qtrain.ops.rms_norm import Norm
from qtrain_kernels.eight_bit.glu import glu_and_quantize, glu_backward_and_quantize
from qtrain_kernels.glu import ACTIVATIONS, glu, glu_backward
from qtrain_kernels.lora.glu import HIGHEST_RANK, glu_and_shrink, glu_and_shrink_backward

__all__ = ["ACTIVATIONS", "Linears", "gated_mlp"]

Linears = tuple[LinearGroup, Sequence[Tensor]]


def gated_mlp(
    x: Tensor,
    gate_up: Linears,
    down: Linears,
    norm: Norm | None = None,
    addend: Tensor | None = None,
    activation: str = "silu",
) -> tuple[Tensor, Tensor]:
    """Return `mlp(norm(x + addend))` and `x + addend`. `activation` is a key of `ACTIVATIONS`."""

    def run(backward_only: bool) -> tuple[Tensor, Tensor]:
        block = _GatedMlp(gate_up[0], down[0], len(gate_up[1]), backward_only, activation)
        return run_block(block, x, addend, norm, [*gate_up[1], *down[1]])

    return sparing_result(run)


@dataclass
class _GatedMlp(Linear):
    """Its `group` is gate and up."""

    down: LinearGroup
    first_count: int  # of the tensors, those that are gate's and up's
    backward_only: bool  # its output is then zeros: its gradients are right, and its largest matmul is left out
    activation: str

    def forward(self, x: Operand, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Any]]:
        gate_up, saved = super().forward(x, tensors[: self.first_count])
        out, saved_by_down = self._forward_down(gate_up, tensors[self.first_count :])
        return out, [*saved, *saved_by_down, gate_up]

    def backward(
        self, grad: Operand, saved: list[Any], x_needs_grad: bool, needs_grad: Sequence[bool]
    ) -> tuple[Tensor | None, Grads]:
        gate_up, down = saved.pop(), Backward(self.down, saved[len(Saved._fields) :], grad)
        del saved[len(Saved._fields) :]
        grad, down_grads = self._backward_down(down, grad, gate_up, needs_grad)
        del gate_up, down
        grad_x, first_grads = super().backward(grad, saved, x_needs_grad, needs_grad)
        return grad_x, first_grads + down_grads

    @property
    def _shrinks_in_glu(self) -> bool:
        return 0 < self.down.rank <= HIGHEST_RANK and not (self.down.has_dropout or self.down.is_one_token)

    def _forward_down(self, gate_up: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Any]]:
        if self.down.is_8_bit:
            scheme = self.down.input_scheme(gate_up.device, partial(glu, gate_up, self.activation))
            x = glu_and_quantize(gate_up, self.activation, scheme) if scheme else glu(gate_up, self.activation)
            return Forward(self.down, tensors, x, self.backward_only)(x)
        down = Forward(self.down, tensors, gate_up, self.backward_only)
        if down.lora and self._shrinks_in_glu:
            return down(*glu_and_shrink(gate_up, down.lora.A, self.activation), saves_x=False)
        return down(glu(gate_up, self.activation), saves_x=False)

    def _backward_down(
        self, down: Backward, grad: Operand, gate_up: Tensor, needs_grad: Sequence[bool]
    ) -> tuple[Operand, Grads]:
        """Return the gradients of `gate_up` and of the last linear's tensors."""
        grad_gate_up: Operand
        if self.down.is_8_bit:
            grad_A, grad_x = down.grad_A(), down.grad_x()
            if (scheme := self.group.matmul.grad_scheme) and not needs_grad[0]:  # a bias sums its gradient in 16 bits
                grad_gate_up = glu_backward_and_quantize(grad_x, gate_up, self.activation, scheme)
            else:
                grad_gate_up, _ = glu_backward(grad_x, gate_up, self.activation)
        elif down.lora and self._shrinks_in_glu:
            in_place = not torch._C._autograd._get_current_graph_task_keep_graph()
            grad_gate_up, grad_A = glu_and_shrink_backward(
                down.base(grad), down.grad_shrunk, gate_up, down.lora.A, self.activation, in_place
            )
        else:
            grad_gate_up, x = glu_backward(down.grad_x(), gate_up, self.activation)
            grad_A = down.grad_A(x)
        return grad_gate_up, down.grads(grad_A, needs_grad[self.first_count])
