"""One projection of all the experts, with its adapter: a grouped matmul and two thin ones, never `W + B @ A`.

The first projection takes each token to its experts' rows, and the last sums those rows. Each is the other's backward.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtrain.first_order import first_order
from qtrain.layers.matmul.grouped import Grouped, Rows
from qtrain_kernels.experts.matmul import grouped_matmul
from qtrain_kernels.experts.outer import grouped_outer
from qtrain_kernels.experts.routing import Routing, sum_by_token


class Factors(NamedTuple):
    """Of each expert's adapter, with any strides."""

    A: Tensor  # [experts, rank, in]
    B: Tensor  # [experts, out, rank]
    scale: float

    @classmethod
    def joined(cls, adapters: Sequence["Factors"]) -> "Factors | None":
        if len(adapters) < 2:
            return next(iter(adapters), None)
        return cls(torch.cat([A for A, _, _ in adapters], 1), torch.cat([scale * B for _, B, scale in adapters], 2), 1)


class Projection(NamedTuple):
    """For one call."""

    matmul: Grouped
    stored: Sequence[Tensor]  # the Parameters themselves, which sharding refills
    factors: Factors | None

    def spread(self, x: Tensor, routing: Routing, bias: Tensor | None) -> Tensor:
        """From tokens to rows."""
        return self._apply(x, routing, bias, True, False)

    def summed(self, rows: Tensor, routing: Routing, backward_only: bool) -> Tensor:
        """From rows to tokens. If nothing will read them, they are zeros, but their gradients are right."""
        return self._apply(rows, routing, None, False, backward_only)

    def _apply(self, x: Tensor, routing: Routing, bias: Tensor | None, spreads: bool, backward_only: bool) -> Tensor:
        A, B, scale = self.factors or (None, None, 1.0)
        return _Linear.apply(x, A, B, bias, routing, _Fixed(self.matmul, self.stored, scale, spreads), backward_only)


class _Fixed(NamedTuple):
    matmul: Grouped
    stored: Sequence[Tensor]
    scale: float
    spreads: bool  # the forward pass gathers its input; otherwise the backward pass gathers its gradient

    def cast(self, A: Tensor, B: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Again in each pass: with an adapter for every expert, copies would rival the activations."""
        return A.to(dtype), torch.mul(B, self.scale, out=B.new_empty(B.shape, dtype=dtype))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, A: Any, B: Any, bias: Tensor | None, routing: Routing, fixed: _Fixed, backward_only: bool
    ) -> Tensor:
        low_rank = None
        if A is not None:
            own_A, own_B = fixed.cast(A, B, x.dtype)
            low_rank = _thin(x, own_A, routing, fixed.spreads), own_B
        # The routing too, so that it always goes with its rows, whatever a second run of the router chooses.
        ctx.fixed = fixed
        ctx.save_for_backward(*((x, A, B, low_rank[0]) if low_rank else [None] * 4), *routing)
        if backward_only:
            return x.new_zeros(()).expand(len(routing.rows), fixed.matmul.out_features)
        out = fixed.matmul(fixed.stored, Rows(x, routing, fixed.spreads, low_rank, bias), backward=False)
        return out if fixed.spreads else sum_by_token(out, routing)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, A, B, shrunk, *tables), fixed, grad = ctx.saved_tensors, ctx.fixed, grad.contiguous()
        routing, gathers = Routing(*tables), not fixed.spreads
        low_rank = grad_x = grad_A = grad_B = grad_bias = None
        if A is not None:
            own_A, own_B = fixed.cast(A, B, grad.dtype)
            low_rank = _thin(grad, own_B.mT, routing, gathers), own_A.mT
            del own_B
        if ctx.needs_input_grad[0]:  # first, since it sets the peak
            grad_x = fixed.matmul(fixed.stored, Rows(grad, routing, gathers, low_rank), backward=True)
            grad_x = grad_x if gathers else sum_by_token(grad_x, routing)
        if low_rank:
            grad_A = grouped_outer(low_rank[0], x, routing, fixed.spreads)
            grad_B = grouped_outer(shrunk, grad, routing, gathers, fixed.scale).mT
        if ctx.needs_input_grad[3]:
            grad_bias = grouped_outer(grad.new_ones(len(grad), 1), grad, routing, gathers)[:, 0]
        return grad_x, grad_A, grad_B, grad_bias, None, None, None


def _thin(x: Tensor, factor: Tensor, routing: Routing, gathers: bool) -> Tensor:
    return grouped_matmul(x.new_empty(len(routing.tokens), factor.shape[1]), x, factor, routing, gathers)
