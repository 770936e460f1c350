"""A layer that saves only its input, and runs again in the backward pass.

It does two things that torch's checkpointing cannot. The MLP goes forward and back a tile of tokens at a time, so its
wide activations never exist for a whole long sequence. And its last product is not repeated: no gradient reads it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states

from qtrain.fused.parking import Parking


class Recomputed(torch.autograd.Function):
    """`mlp(attention(hidden))`, where both add their own residual. `trained` is every parameter that they train."""

    @staticmethod
    def forward(
        ctx: Any,
        attention: Callable[[Tensor], Tensor],
        mlp: Callable[..., Tensor],
        tile: int,
        parking: Parking | None,
        hidden: Tensor,
        *trained: Tensor,
    ) -> Tensor:
        ctx.attention, ctx.mlp, ctx.tile, ctx.parking, ctx.trained = attention, mlp, tile, parking, trained
        ctx.conditions = Conditions(hidden)
        if parking:
            ctx.parked = parking.park(hidden)
        else:
            ctx.save_for_backward(hidden)
        return _join([mlp(rows) for rows in attention(hidden).flatten(0, 1).split(tile)]).view(hidden.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden = ctx.parking.fetch(ctx.parked) if ctx.parking else ctx.saved_tensors[0]
        hidden = hidden.detach().requires_grad_(ctx.needs_input_grad[4])
        totals: list[Tensor | None] = [None] * len(ctx.trained)

        def back_through(out: Tensor, grad_out: Tensor, x: Tensor) -> Any:
            inputs = [*ctx.trained, x] if x.requires_grad else ctx.trained
            grads = torch.autograd.grad(out, inputs, grad_out, allow_unused=True)
            for index, (total, part) in enumerate(zip(totals, grads, strict=False)):
                if part is not None:
                    totals[index] = part if total is None else total + part
            return grads[-1] if x.requires_grad else None

        with ctx.conditions.same_random_numbers():
            stream, grad_tiles = ctx.conditions.run(ctx.attention, hidden), []
            for rows, grad_rows in zip(
                *(t.detach().flatten(0, 1).split(ctx.tile) for t in (stream, grad)), strict=True
            ):
                out = ctx.conditions.run(ctx.mlp, rows.requires_grad_(), backward_only=True)
                grad_tiles.append(back_through(out, grad_rows, rows))
        grad_stream = _join(grad_tiles).view(stream.shape)
        del out, grad_tiles
        grad_hidden = back_through(stream, grad_stream, hidden) if stream.requires_grad else None
        return None, None, None, None, grad_hidden, *totals


def _join(tiles: Sequence[Tensor]) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(list(tiles))


class Conditions:
    """The autocast and generator states that the forward pass met."""

    def __init__(self, like: Tensor) -> None:
        self._kind = kind = like.device.type
        self._autocast = {"dtype": torch.get_autocast_dtype(kind), "enabled": torch.is_autocast_enabled(kind)}
        # A generator cannot be read during a capture, so passes that draw numbers here are never captured.
        is_captured = like.is_cuda and torch.cuda.is_current_stream_capturing()
        self._generators = None if is_captured else (torch.get_rng_state(), *get_device_states(like))

    def run(self, function: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
        with torch.enable_grad(), torch.autocast(self._kind, **self._autocast):  # type: ignore[arg-type]
            return function(x, **options)

    @contextlib.contextmanager
    def same_random_numbers(self) -> Iterator[None]:
        if self._generators is None:
            yield
            return
        cpu_state, devices, states = self._generators
        with torch.random.fork_rng(devices):
            torch.set_rng_state(cpu_state)
            set_device_states(devices, states)
            yield
