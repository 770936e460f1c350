"""What an experts module computes, from its weights and adapters as they are at the call.

The routing weight multiplies the activation between the two projections. So it gets its gradient without the experts'
outputs, which recomputation then skips.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.first_order import first_order
from qtrain.layers.backends import Backend
from qtrain.layers.experts.linear import Factors, Projection
from qtrain.layers.experts.share import share_of
from qtrain.layers.experts.stacks import has_output_norm, packed_stacks, projection_names, projection_shape, stacks_of
from qtrain.layers.frozen import compute_dtype_of
from qtrain.layers.matmul.choice import choose_grouped
from qtrain.layers.matmul.eight_bit import EightBits
from qtrain.layers.matmul.grouped import Grouped
from qtrain.layers.placed import backend_of
from qtrain_kernels.experts.glu import Glu, weighted_glu, weighted_glu_backward
from qtrain_kernels.experts.routing import Routing, route

Adapters = Mapping[str, Sequence[Factors]]  # by projection


def why_not_grouped(experts: Any) -> str | None:
    """Why only its own forward gives its result, if that is so."""
    if has_output_norm(experts):
        return "experts that have a norm on their outputs"
    if any(getattr(experts, name).requires_grad for name in projection_names(experts)):
        return "fully trained experts"
    return None


@dataclass
class ExpertsForward:
    """It is exact, unless a subclass asks for more. Without a `glu` it calls the module's own activation."""

    experts: Any
    adapters: Adapters
    glu: Glu | None

    def __call__(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Of tokens `[T, H]`, and each one's experts and routing weights `[T, k]`."""
        experts, rows = self.experts, x.to(compute_dtype_of(x))
        first, last = projection_names(experts)
        count = projection_shape(experts, last)[0]
        routing, order = route(choices, count, is_sparse=bool(share_of(experts)))
        weights = weights.masked_fill(choices >= count, 0)  # whose rows hold anything, as would their gradients

        bias = biased = None
        if experts.has_bias:
            bias = getattr(experts, f"{first}_bias")
            shares = weights.new_zeros(len(x), count + 1).scatter_add(1, choices.long().clamp(max=count), weights)
            biased = F.linear(shares[:, :count].to(rows.dtype), experts.down_proj_bias.T.to(rows.dtype))
        rows = self._projection(first, routing, rows).spread(rows, routing, bias)
        rows = self._activated(rows, weights.flatten().gather(0, order))
        down = self._projection(last, routing, rows)
        out = self.sparing(lambda backward_only: down.summed(rows, routing, backward_only))
        return (out if biased is None else out + biased).to(x.dtype)

    def eight_bits(self, projection: str, x: Tensor) -> EightBits | None:
        return None

    def chose(self, projection: str, matmul: Grouped) -> None:
        pass

    def sparing(self, last: Callable[[bool], Tensor]) -> Tensor:
        return last(False)

    def _projection(self, name: str, routing: Routing, x: Tensor) -> Projection:
        stacks, is_one_token = stacks_of(self.experts, name), len(routing.rows) == 1
        backends = [backend_of(part, is_one_token) for part in packed_stacks(self.experts, name)] or [Backend()]
        matmul = choose_grouped([stack.format for stack in stacks], backends, routing, self.eight_bits(name, x))
        self.chose(name, matmul)
        stored = [tensor for stack in stacks for tensor in stack.tensors]
        adapters = self.adapters.get(name, ())
        if any(len(factors.A) != routing.experts for factors in adapters):
            raise QtrainError("an adapter came after enable_expert_parallel; call that again")
        return Projection(matmul, stored, Factors.joined(adapters))

    def _activated(self, rows: Tensor, weights: Tensor) -> Tensor:
        if self.glu:
            return _WeightedGlu.apply(rows, weights, self.glu)
        activate = self.experts._apply_gate if self.experts.has_gate else self.experts.act_fn
        return (activate(rows) * weights[:, None]).to(rows.dtype)


class _WeightedGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor, glu: Glu) -> Tensor:
        ctx.glu = glu
        ctx.save_for_backward(gate_up, weights)
        return weighted_glu(gate_up, weights, glu)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, weights = ctx.saved_tensors
        return *weighted_glu_backward(gate_up, weights, ctx.glu, grad), None
