"""Work that saves little more than its input, and runs again in the backward pass.

As in torch's non-reentrant checkpointing, the graph is the first run's, and the second only makes its saved tensors
again. So gradients reach whatever the work read, such as another layer's keys. Unlike there, an MLP goes forward and
back a tile of tokens at a time, a last matmul that no gradient reads is not repeated, and nor is a long attention.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from qtrain.errors import QtrainError
from qtrain.first_order import first_order
from qtrain.ops.attention_memo import AttentionMemo
from qtrain.ops.conditions import Conditions
from qtrain.ops.offload import ActivationOffload

Result = TypeVar("Result")


class Recomputation(NamedTuple):
    tile: int  # the MLP's tokens at a time
    offload: ActivationOffload | None  # where what is saved waits, if not on the device
    saves_attention: bool


class _Run:
    """Of recomputed work. It counts the tensors that are saved, and the blocks that could spare their result."""

    def __init__(self, how: Recomputation | None, memo: AttentionMemo | None = None, unread: int | None = None) -> None:
        self.how, self.memo, self.unread = how, memo, unread  # the block whose result nothing reads
        self.shapes: list[torch.Size] = []
        self.block_ends: list[int] = []
        self.decisions: list[Tensor] = []  # that a first run has made, or that a second has yet to repeat
        self.is_second = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _run.set(self)
        try:
            yield
        finally:
            _run.reset(token)


_run: ContextVar[_Run | None] = ContextVar("run", default=None)


def recomputed(
    first: Callable[[Tensor], Result], again: Callable[[Tensor], Any], x: Tensor, how: Recomputation
) -> Result:
    """Return `first(x)`. The backward pass calls `again`, which must do the same work, and may not let it finish."""
    frame = _Frame(again, x, how)
    with frame.first.entered(), saved_tensors_hooks(frame.pack, frame.unpack):
        result = first(x)
    if frame.first.shapes:
        frame.keep([x.detach(), *(memo.take_results() if (memo := frame.first.memo) else ())])
    return result


def tiled(how: Recomputation) -> contextlib.AbstractContextManager[None]:
    """For work with no gradient, which must fit where recomputed work does."""
    return _Run(how).entered()


def current_memo() -> AttentionMemo | None:
    return run.memo if (run := _run.get()) else None


def as_first_decided(decision: Tensor) -> Tensor:
    """In a second run, the first one's. Its values may differ by a rounding, and so decide a near tie otherwise."""
    if not (run := _run.get()):
        return decision
    if run.is_second:
        return run.decisions.pop(0)
    run.decisions.append(decision)
    return decision


def sparing_result(block: Callable[[bool], Result]) -> Result:
    """Return `block(backward_only)`. That is true in a second run if nothing after the block saved a tensor."""
    if not (run := _run.get()):
        return block(False)
    result = block(len(run.block_ends) == run.unread)
    run.block_ends.append(len(run.shapes))
    return result


def needs_tiles(x: Tensor) -> bool:
    return bool((run := _run.get()) and run.how and x.shape[:-1].numel() > run.how.tile)


def in_tiles(function: Callable[..., Tensor], x: Tensor, parameters: Sequence[Tensor], *others: Tensor) -> Tensor:
    """`function(x, *others)`, which takes each token alone and keeps its width. Its activations never exist for all."""
    run, trained = _run.get(), [parameter for parameter in parameters if parameter.requires_grad]
    assert run and run.how
    sizes = run.how.tile, 1 + len(others)
    return sparing_result(lambda backward_only: _Tiled.apply(function, *sizes, backward_only, x, *others, *trained))


class _AllSaved(Exception):
    pass


class _Frame:
    """Only the graph's saved tensors hold it, so it goes when they have been used."""

    def __init__(self, again: Callable[[Tensor], Any], x: Tensor, how: Recomputation) -> None:
        self.first = _Run(how, AttentionMemo() if how.saves_attention else None)
        self._again, self._offload, self._conditions, self._needs_grad = (
            again,
            how.offload,
            Conditions(x),
            x.requires_grad,
        )
        self._remade: dict[int, Tensor] = {}

    def keep(self, tensors: list[Tensor]) -> None:
        self._offloaded = self._offload and self._offload.offload(tensors)
        self._fetch = self._offloaded.fetch if self._offloaded else tensors.copy

    def pack(self, tensor: Tensor) -> int:
        self.first.shapes.append(tensor.shape)
        return len(self.first.shapes) - 1

    def unpack(self, index: int) -> Tensor:
        if index not in self._remade:
            self._remade = dict(enumerate(self._run_again()))
        if self._offloaded and index < len(self.first.shapes) / 2:  # by now the MLP has had its peak
            self._offloaded.prefetch_previous()
        return self._remade.pop(index)

    def _run_again(self) -> list[Tensor]:
        (x, *results), first = self._fetch(), self.first
        total, saved = len(first.shapes), list[Tensor]()
        run = _Run(first.how, first.memo, first.block_ends.index(total) if total in first.block_ends else None)
        run.decisions, run.is_second = list(first.decisions), True
        if run.memo:
            run.memo.start_second_pass(results)

        def pack(tensor: Tensor) -> None:
            saved.append(tensor.detach())
            if len(saved) == total:
                raise _AllSaved

        hooks = saved_tensors_hooks(pack, _never_unpacked)
        with contextlib.suppress(_AllSaved), self._conditions.restored(), run.entered(), hooks:
            self._again(x.detach().requires_grad_(self._needs_grad))
        remade, saved[:] = saved[:], []  # a mapping may keep this run's graph, and so `pack`
        if [tensor.shape for tensor in remade] != first.shapes:
            raise QtrainError("a layer changed between its forward and backward passes, so it cannot be recomputed")
        return remade


def _never_unpacked(_: None) -> Tensor:
    raise AssertionError("a second run's graph is only for its saved tensors")


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, tile: int, count: int, backward_only: bool, *tensors: Tensor) -> Tensor:
        """The first `count` tensors are its inputs, and the rest are trained."""
        inputs, x = tensors[:count], tensors[0]
        ctx.function, ctx.tile, ctx.trained, ctx.conditions = function, tile, tensors[count:], Conditions(x)
        ctx.save_for_backward(*inputs)
        if backward_only:
            return x.new_zeros(()).expand(x.shape)
        with _Run(None).entered():
            return _joined(([function(*parts)] for parts in _tiles(inputs, tile)), [x])[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, totals = ctx.saved_tensors, list[Any]([None] * len(ctx.trained))

        def back_through(grad_rows: Tensor, *parts: Tensor) -> Sequence[Tensor]:
            leaves = [part.requires_grad_() for part in parts if part.is_floating_point()]
            with ctx.conditions.autocast(), _Run(None, unread=0).entered():
                out = ctx.function(*parts)
            grads = torch.autograd.grad(out, [*leaves, *ctx.trained], grad_rows, allow_unused=True)
            pairs = zip(totals, grads[len(leaves) :], strict=True)
            totals[:] = [part if total is None else total + part for total, part in pairs]
            return grads[: len(leaves)]

        with ctx.conditions.same_random_numbers(), without_hooks(ctx.trained):
            tiles = itertools.starmap(back_through, _tiles([grad, *inputs], ctx.tile))
            grads = iter(_joined(tiles, [x for x in inputs if x.is_floating_point()]))
        return *[None] * 4, *(next(grads) if x.is_floating_point() else None for x in inputs), *totals


@contextlib.contextmanager
def without_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """They must see a weight's whole gradient, once, and no tile's or trial's too. Autograd holds these very tables."""
    tables = [(table, table.copy()) for weight in weights if (table := weight._backward_hooks)]
    try:
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _tiles(inputs: Sequence[Tensor], tile: int) -> Iterator[tuple[Tensor, ...]]:
    """With as many axes as before, of which only the tokens' and the last are longer than 1."""
    rows = (x.detach().reshape(*[1] * (x.ndim - 2), -1, x.shape[-1]) for x in inputs)
    return zip(*(x.split(tile, dim=-2) for x in rows), strict=True)


def _joined(tiles: Iterator[Sequence[Tensor]], like: Sequence[Tensor]) -> list[Tensor]:
    """Each is copied as it comes, or they would all exist twice."""
    outs, first = list[Tensor](), 0
    for parts in tiles:
        outs = outs or [part.new_empty(x.shape) for part, x in zip(parts, like, strict=True)]
        rows = slice(first, first := first + parts[0].shape[-2])
        for out, part in zip(outs, parts, strict=True):
            out.view(-1, out.shape[-1])[rows] = part.flatten(0, -2)
    return outs
