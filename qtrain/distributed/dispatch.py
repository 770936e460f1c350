"""Takes each token to the ranks that hold its experts, once to each, and brings back one weighted sum from each.

Tokens are routed twice by the same code: to ranks, and there to experts. The exchange lies outside an MLP's tiles, of
which ranks have unequal numbers. A rank that receives nothing works on one row of no expert, so that its backward pass
and recomputation make the same calls as the others'.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from qtrain.distributed.exchange import CODECS, Exchange
from qtrain.first_order import first_order
from qtrain.layers.experts.share import Experts
from qtrain.layers.frozen import compute_dtype_of
from qtrain_kernels.experts.routing import Routing, route, sum_by_token
from qtrain_kernels.wire import Wire


def dispatch(exchange: Exchange, count: int, forward: Experts, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Each rank's `forward` has `count` experts, and takes a choice of `count` for none of them.

    Every rank of the group must call this, and go back through its result if any does.
    """
    trip, wire = _Trip.plan(exchange, choices // count), CODECS[exchange.codec]
    rows = _Travel.apply(x.to(compute_dtype_of(x)), trip, wire, True)
    routes = _Travel.apply(torch.cat([weights.float(), choices.float()], dim=1), trip, None, True)
    if is_idle := not len(rows):  # it must still save what the others do, or recomputation would leave them waiting
        rows, routes = F.pad(rows, (0, 0, 0, 1)), F.pad(routes, (0, 0, 0, 1), value=-1)

    own_weights, own = routes.chunk(2, dim=1)
    own = own.detach().long() - count * dist.get_rank(exchange.group)
    sums = forward(rows, own.masked_fill((own < 0) | (own > count), count), own_weights.to(weights.dtype))
    return _Travel.apply(sums[:0] if is_idle else sums, trip, wire, False).to(x.dtype)


class _Trip(NamedTuple):
    exchange: Exchange
    routing: Routing  # of this rank's tokens, with ranks in place of experts
    sent: list[int]
    received: list[int]

    @classmethod
    def plan(cls, exchange: Exchange, holders: Tensor) -> Self:
        """From the rank that holds each of each token's experts. The host waits for the counts."""
        size = dist.get_world_size(exchange.group)
        ranks = torch.arange(size, device=holders.device)
        routing, _ = route(ranks.where((holders[:, :, None] == ranks).any(1), size), size)
        sent = routing.bounds.diff()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=exchange.group)
        return cls(exchange, routing, *torch.stack([sent, received]).tolist())

    def out(self, x: Tensor, wire: Wire | None) -> Tensor:
        rows = x.index_select(0, self.routing.tokens[: sum(self.sent)])
        return self.exchange.send_rows(rows, self.sent, self.received, wire)

    def back(self, rows: Tensor, wire: Wire | None) -> Tensor:
        return sum_by_token(self.exchange.send_rows(rows, self.received, self.sent, wire), self.routing)


class _Travel(torch.autograd.Function):
    """Each way is the other's backward pass. Gradients pass straight through the rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, trip: _Trip, wire: Wire | None, is_outward: bool) -> Tensor:
        way, ctx.way_back = (trip.out, trip.back) if is_outward else (trip.back, trip.out)
        ctx.wire = wire
        return way(x, wire)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.way_back(grad, ctx.wire), None, None, None
