"""Replays a sharded decoder a layer at a time, inside the hooks that gather each layer's weights.

A wrapper sees the same calls as ever, so ranks need not agree on what they replay. Gathered weights have no fixed
address, so each replay first copies them to buffers that all the layers share.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qtrain.distributed.flat import Flat
from qtrain.engine.graphs.capture import NotReplayable, is_watched
from qtrain.engine.graphs.fingerprint import Fingerprint
from qtrain.engine.graphs.pools import Pool, Pools
from qtrain.engine.graphs.recording import Place, Recording
from qtrain.engine.graphs.signature import inputs_of, kind_of_call, size_of, with_inputs
from qtrain.fused.layer import recomputation_of
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import Decode, layer_state
from qtrain.fused.stock import described, first_unknown

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


def why_not_alone(layer: nn.Module) -> str | None:
    """The hooks on the layer itself still run, but none inside it, not even sharding's."""
    part = next((part for child in layer.children() if (part := first_unknown(child)) is not None), None)
    return None if part is None else f"a graph would not call {described(part)}"


class Series:
    """The layers' recordings for one size of pass. Its first pass makes each beside the others' activations."""

    def __init__(self, pools: Pools, attempt: Callable[[Callable[[], None]], None]) -> None:
        """`attempt` makes each recording, and swallows its failure."""
        self.is_spent = False  # once a layer has changed, or could not be recorded; the rest then run as Python
        self._pools, self._attempt, self._identity = pools, attempt, object()
        self._recordings: list[LayerRecording] = []
        self._is_whole = False
        self._depth = 0  # of the pass's next layer
        self._held_bytes = 0  # of activations, while it is recorded

    def decode(self, decode: Decode, run: Pass, given: dict[str, Any]) -> Any:
        self._depth, run.replay_layer = 0, self._call_layer
        try:
            output = decode(run, given)
            self._is_whole = True
            return output
        finally:
            run.replay_layer = None
            self.is_spent |= not self._is_whole
            for recording in self._recordings:
                recording.edges.clear()

    def _call_layer(self, run: Pass, layer: nn.Module, work: Callable[..., Any], given: dict[str, Any]) -> Any:
        depth, inputs = self._depth, inputs_of(run, given)
        if not (self.is_spent or self._is_whole or why_not_alone(layer)):
            self._attempt(partial(self._record, run, layer, work, given))
        recording = None if self.is_spent or depth == len(self._recordings) else self._recordings[depth]
        if not (recording and recording.serves(run, layer, given, inputs)):
            self.is_spent = True
            return work(run, **given)
        self._depth += 1
        return recording(inputs)

    def _record(self, run: Pass, layer: nn.Module, work: Callable[..., Any], given: dict[str, Any]) -> None:
        pool, device = self._pools.take(run), run.state.model.device
        before = pool.capturer.bytes, _allocated(device)
        recording = LayerRecording(pool, Place(self._identity, len(self._recordings)), run, layer, work, given)
        held = max(0, _allocated(device) - before[1])
        self._held_bytes += held  # which count both as allocated and as the pool's
        # A layer that has been replayed keeps the pool, so a shortage must be foreseen.
        each = min(held, pool.capturer.bytes - before[0]) + (0 if recording.offload else given["hidden"].nbytes)
        if self._pools.room(run) + self._held_bytes < each * (len(run.state.parts.layers) - len(self._recordings) - 1):
            raise torch.OutOfMemoryError
        self._recordings.append(recording)


class LayerRecording(Recording):
    """Of `work(run, **given)`. Its inputs wait outside the pool, and are copied in again for the backward pass."""

    def __init__(
        self, pool: Pool, place: Place, run: Pass, layer: nn.Module, work: Callable[..., Any], given: dict[str, Any]
    ) -> None:
        hidden, args, kwargs = given["hidden"], given["args"], given["kwargs"]
        if is_watched(hidden.device):
            raise NotReplayable("the wrapper recomputes the layers itself")
        values = tree_leaves((*args, *kwargs.values()), is_leaf=lambda value: isinstance(value, dict | list))
        if not all(isinstance(value, (Tensor, *_CONSTANTS)) for value in values):
            raise NotReplayable("the layers are sharded, and hand more than tensors to each other")

        state = layer_state(layer)
        how = recomputation_of(run, layer, state, hidden) if layer.training else None
        self.offload = how.offload if how else None
        if how and how.offload:
            state = replace(state, recomputation=how._replace(offload=None, saves_attention=False))

        def work_on(*inputs: Tensor) -> Any:
            own_run, own_given = with_inputs(run, given, inputs)
            return work(own_run, **own_given, state=state)

        inputs, weights = inputs_of(run, given), list(layer.parameters())
        copies = [pool.buffer(("weight", index), x.shape, x.dtype) for index, x in enumerate(weights)]
        self._by_dtype: defaultdict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for copy, weight in zip(copies, weights, strict=True):
            self._by_dtype[weight.dtype][0].append(copy)
            self._by_dtype[weight.dtype][1].append(weight)
        self._tables = [part._parameters for part in layer.modules() if part._parameters]
        self._signature = self._signature_of(run, layer, given, inputs)

        self._copy_weights()
        with _reading_from(copies, layer):
            super().__init__(pool, layer, Fingerprint(layer, is_sharded=True), run, work_on, inputs, place)

    def serves(self, run: Pass, layer: nn.Module, given: dict[str, Any], inputs: list[Tensor]) -> bool:
        return self._signature == self._signature_of(run, layer, given, inputs) and self.fingerprint.matches()

    def _signature_of(self, run: Pass, layer: nn.Module, given: dict[str, Any], inputs: list[Tensor]) -> list[Any]:
        weights = [x for table in self._tables for x in table.values() if x is not None]
        # 8-bit matmuls keep scales that come from the packed weights' values.
        traits = [(id(x), x.shape, x.dtype, x.requires_grad if x.is_floating_point() else x._version) for x in weights]
        return [layer, is_watched(inputs[0].device), kind_of_call(run, given, inputs), size_of(run, inputs), traits]

    @torch.no_grad()
    def _copy_weights(self) -> None:
        for copies, weights in self._by_dtype.values():
            torch._foreach_copy_(copies, weights)

    def _load(self, inputs: Sequence[Tensor]) -> None:
        super()._load(inputs)
        self._copy_weights()

    def _keep(self, inputs: list[Tensor]) -> Callable[[], list[Tensor]]:
        if not self.offload:
            return super()._keep(inputs)
        return partial(_fetched, self.offload.offload([inputs[0].detach()]), super()._keep(inputs[1:]))

    def _restore(self, kept: Callable[[], list[Tensor]], is_overwritten: bool) -> None:
        self._load(kept())  # since other layers have used the buffers


def _fetched(offloaded: Any, others: Callable[[], list[Tensor]]) -> list[Tensor]:
    hidden = offloaded.fetch()
    offloaded.prefetch_previous()
    return [*hidden, *others()]


@contextlib.contextmanager
def _reading_from(copies: list[Tensor], layer: nn.Module) -> Iterator[None]:
    """The parameters stay the same objects, by which 8-bit matmuls know their scales."""

    def assign(values: list[Tensor]) -> None:
        for weight, value in zip(layer.parameters(), values, strict=True):
            weight.data = value
        for part in layer.children():
            if isinstance(part, Flat):
                part.view(part.words)

    gathered = [weight.data for weight in layer.parameters()]
    assign(copies)
    try:
        yield
    finally:
        assign(gathered)


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
