"""One shape of work as a forward graph and a backward graph, behind one autograd function.

What goes in and comes out is copied, so callers may keep it. Gradients leave through autograd, so accumulation, hooks
and DDP see them as ever. Activations stay in the pool, where a later forward replay may overwrite them: a backward pass
that finds its own gone replays the forward again.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_flatten, tree_unflatten

from qtrain.engine.graphs.capture import NotReplayable, Replay, uncached_autocast
from qtrain.engine.graphs.fingerprint import Fingerprint
from qtrain.engine.graphs.outlet import Outlet
from qtrain.engine.graphs.pools import Pool, scratch_bytes
from qtrain.engine.graphs.signature import constants_of
from qtrain.engine.placement import prefetchers_of
from qtrain.engine.trial import same_dropout, trained
from qtrain.errors import QtrainError
from qtrain.first_order import first_order
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import ModelChanged
from qtrain.fused.stock import trains_other_tensors
from qtrain.ops.conditions import Conditions, taping_seeds


class Place(NamedTuple):
    """Of a recording, among those that make up one pass."""

    series: object
    depth: int


class Recording:
    """Of `work(*inputs)`, which runs `module` and returns a tree of tensors and constants."""

    def __init__(
        self,
        pool: Pool,
        module: nn.Module,
        fingerprint: Fingerprint,
        run: Pass,
        work: Callable[..., Any],
        inputs: list[Tensor],
        place: Place | None = None,
    ) -> None:
        """With a `place`, its activations stay allocated until `edges` is cleared, for others to record beside."""
        if trains_other_tensors(module):
            raise NotReplayable("a module holds a tensor that needs a gradient, and is no parameter")
        self.fingerprint, self._pool, self._prefetchers = fingerprint, pool, prefetchers_of(module)
        self._place, self._keeps_graph = place or Place(object(), 0), bool(place)
        self._inputs = [pool.buffer(index, x.shape, x.dtype).copy_(x.detach()) for index, x in enumerate(inputs)]
        self._weights = trained(module)
        self._backward: Replay | None = None
        self._scratch: Tensor | None = None

        device, is_last = pool.capturer.device, not place or module is run.state.parts.layers[-1]
        with _fresh_leaves(module) as weights, uncached_autocast(device), taping_seeds(), same_dropout(device):
            leaves = [own.detach().requires_grad_(x.requires_grad) for own, x in zip(self._inputs, inputs, strict=True)]
            if edges := self._capture_forward(partial(work, *leaves)):
                self._capture_backward(edges, [*leaves, *weights], scratch_bytes(run) if is_last else 0)
            self._try_out()
        self._constants = constants_of(run.state)  # which might otherwise be freed
        self.edges = edges if place else {}
        if not fingerprint.matches():
            raise NotReplayable("a module changes its own attributes as it runs")

    def __call__(self, inputs: list[Tensor], confirm: Callable[[], None] = lambda: None) -> Any:
        """`confirm` runs while the GPU works. If it raises, the replay leaves no trace."""
        conditions = Conditions(self._outputs[0])
        self._load(inputs)
        self._run_forward()
        try:
            confirm()
        except ModelChanged:
            conditions.rewind()
            raise
        if self._backward:
            sources = [*inputs, *self._weights]
            used = [sources[index] for index in self._outlet.indices]
            outputs = iter(_Replayed.apply(self, inputs, conditions, *used))
        else:
            outputs = map(Tensor.clone, self._outputs)
        return tree_unflatten([next(outputs) if leaf is Tensor else leaf for leaf in self._leaves], self._layout)

    def _capture_forward(self, work: Callable[[], Any]) -> dict[int, GradientEdge]:
        """Return where the backward pass begins, by output, and not the outputs, whose memory that can use."""
        with self._capturing() as self._forward:
            leaves, self._layout = tree_flatten(work())
            outputs = list(filter(torch.is_tensor, leaves))
            edges = {index: get_gradient_edge(x.view_as(x)) for index, x in enumerate(outputs) if x.requires_grad}
        self._leaves = [Tensor if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self._outputs = list(map(self._pool.capturer.unowned, outputs))
        return edges

    def _capture_backward(self, edges: dict[int, GradientEdge], leaves: list[Tensor], scratch: int) -> None:
        if not (wanted := [leaf for leaf in leaves if leaf.requires_grad]):
            raise NotReplayable("nothing in the decoder is trained")
        self._outlet = Outlet(leaves, self._pool.capturer.device)
        unowned, like = self._pool.capturer.unowned, self._outputs[0]
        one_thread = torch.autograd.set_multithreading_enabled(False)  # cuBLAS would give the other a workspace too
        with one_thread, self._capturing() as self._backward, torch.autocast(like.device.type, enabled=False):
            self._scratch = unowned(like.new_empty(scratch, dtype=torch.uint8)) if scratch else None
            # The outputs' gradients enter by hooks, since `grad` would hold them to the end.
            held = {index: torch.empty_like(self._outputs[index]) for index in edges}
            self._grads = {index: unowned(place) for index, place in held.items()}
            for index, edge in edges.items():
                edge.node.register_prehook(lambda _, index=index: (held.pop(index),))
            roots, entering = list(edges.values()), list(self._grads.values())
            self._outlet.collect(torch.autograd.grad(roots, wanted, entering, self._keeps_graph, allow_unused=True))

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[Replay]:
        for prefetcher in self._prefetchers:
            prefetcher.release()
        with self._pool.capturer.capturing() as replay, contextlib.ExitStack() as ending:
            for prefetcher in self._prefetchers:
                ending.callback(prefetcher.release)
            yield replay

    def _try_out(self) -> None:
        """Only a replay shows whether the backward pass draws numbers, where it should repeat the forward's."""
        before = _generator_state(device := self._outputs[0].device)
        self._run_forward()
        if self._backward and not torch.equal(before, between := _generator_state(device)):
            self._outlet.run(self._backward)
            if not torch.equal(between, _generator_state(device)):
                raise NotReplayable("a graph can repeat only LoRA's dropout for recomputation")

    def _load(self, inputs: Sequence[Tensor]) -> None:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given.detach())

    def _run_forward(self) -> None:
        self._pool.turn.take(*self._place)
        self._pool.scratch = self._scratch
        self._forward()

    def _keep(self, inputs: list[Tensor]) -> Callable[[], list[Tensor]]:
        """For the backward pass."""
        return [x.detach().clone() for x in inputs].copy

    def _restore(self, kept: Callable[[], list[Tensor]], is_overwritten: bool) -> None:
        """What the graphs read, before the backward pass."""
        if is_overwritten:
            self._load(kept())

    def _run_backward(self, grads: Sequence[Tensor]) -> list[Tensor]:
        assert self._backward
        self._pool.turn.take(*self._place)
        torch._foreach_copy_(list(self._grads.values()), [grads[index] for index in self._grads])
        return self._outlet.run(self._backward)


class _Replayed(torch.autograd.Function):
    """Stands for a forward replay that has just been launched."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, inputs: list[Tensor], conditions: Conditions, *used: Tensor) -> Any:
        ctx.replay = recording, recording._keep(inputs), conditions
        ctx.save_for_backward(*(x for x in used if isinstance(x, nn.Parameter)))
        recording._pool.turn.holders[recording._place.depth] = conditions
        return tuple(x.clone() for x in recording._outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # which raises if this has run before, or if a weight has been updated since
        recording, kept, conditions = ctx.replay
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.replay  # or a loss that the caller keeps would keep the pool
        if not recording.fingerprint.has_its_tensors():
            raise QtrainError("the model was moved or cast between its forward and backward passes")
        is_overwritten = recording._pool.turn.holders.get(recording._place.depth) is not conditions
        recording._restore(kept, is_overwritten)
        if is_overwritten:
            with conditions.same_random_numbers():
                recording._run_forward()
        return None, None, None, *recording._run_backward(grads)


@contextlib.contextmanager
def _fresh_leaves(module: nn.Module) -> Iterator[list[Tensor]]:
    """In place of the trained weights, whose hooks must not run in a capture, nor autograd join their own stream."""
    fresh = {weight: nn.Parameter(weight.detach()) for weight in trained(module)}
    places = [(part._parameters, name, x) for part in module.modules() for name, x in part._parameters.items()]
    try:
        for table, name, weight in places:
            table[name] = fresh.get(weight, weight)  # type: ignore[arg-type]
        yield list(fresh.values())
    finally:
        for table, name, weight in places:
            table[name] = weight


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
