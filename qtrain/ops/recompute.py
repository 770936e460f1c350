"""A layer that saves little more than its input, and runs again in the backward pass.

It does two things that torch's checkpointing cannot. The MLP goes forward and back a tile of tokens at a time, so its
wide activations never exist for a whole long sequence. And its last matmul is not repeated: no gradient reads it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states

from qtrain.ops.attention_memo import AttentionMemo
from qtrain.ops.offload import ActivationOffload

Half = Callable[..., tuple[Tensor, Tensor]]  # of a layer: returns the residual, and what is to be added to it


class Recomputation(NamedTuple):
    tile: int  # the MLP's tokens at a time
    offload: ActivationOffload | None  # where what is saved waits, if not on the device
    saves_attention: bool


class Recomputed(torch.autograd.Function):
    """The sum of `mlp(*attention(hidden))`. `trained` is every parameter that they train."""

    @staticmethod
    def forward(ctx: Any, attention: Half, mlp: Half, how: Recomputation, hidden: Tensor, *trained: Tensor) -> Tensor:
        ctx.attention, ctx.mlp, ctx.how, ctx.trained = attention, mlp, how, trained
        ctx.conditions, ctx.memo = Conditions(hidden), AttentionMemo() if how.saves_attention else None
        halfway = attention(hidden, memo=ctx.memo)
        saved = [hidden, *(ctx.memo.take_results() if ctx.memo else ())]
        if how.offload:
            ctx.offloaded = how.offload.offload(saved)
        else:
            ctx.save_for_backward(*saved)
        return _join([torch.add(*mlp(*rows)) for rows in _tiles(halfway, how.tile)]).view(hidden.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *results = ctx.how.offload.fetch(ctx.offloaded) if ctx.how.offload else ctx.saved_tensors
        hidden = hidden.detach().requires_grad_(ctx.needs_input_grad[3])
        if ctx.memo:
            ctx.memo.start_second_pass(results)
        totals: list[Tensor | None] = [None] * len(ctx.trained)

        def back_through(addends: Sequence[Tensor], grad_sum: Tensor, x: Tensor) -> Any:
            if not (addends := [addend for addend in addends if addend.requires_grad]):
                return None
            inputs = [*ctx.trained, x] if x.requires_grad else ctx.trained
            grads = torch.autograd.grad(addends, inputs, [grad_sum] * len(addends), allow_unused=True)
            for index, (total, part) in enumerate(zip(totals, grads, strict=False)):
                if part is not None:
                    totals[index] = part if total is None else total + part
            return grads[-1] if x.requires_grad else None

        def back_through_mlp(residual: Tensor, addend: Tensor, grad_rows: Tensor) -> Tensor:
            addends = ctx.conditions.run(ctx.mlp, residual.requires_grad_(), addend=addend, backward_only=True)
            return back_through(addends, grad_rows, residual)

        with ctx.conditions.same_random_numbers():
            halfway = ctx.conditions.run(ctx.attention, hidden, memo=ctx.memo)
            grad_halfway = _join([back_through_mlp(*rows) for rows in _tiles([*halfway, grad], ctx.how.tile)])
        return None, None, None, back_through(halfway, grad_halfway.view(grad.shape), hidden), *totals


def _tiles(tensors: Sequence[Tensor], tile: int) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.detach().flatten(0, 1).split(tile) for tensor in tensors), strict=True)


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

    def run(self, function: Half, x: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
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
