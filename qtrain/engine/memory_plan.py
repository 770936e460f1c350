"""Chooses, layer by layer, the fastest way to hold a pass's activations that fits in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qtrain.distributed.agreement import from_every_rank
from qtrain.distributed.units import held_bytes
from qtrain.engine.free_memory import is_integrated, room_on_gpu, room_on_host
from qtrain.engine.host_embedding import HostEmbedding, can_move_embedding
from qtrain.engine.memory_estimate import MemoryEstimate
from qtrain.errors import QtrainError
from qtrain.fused.state import ModelState, layer_state
from qtrain.ops.offload import ActivationOffload, pinned_bytes
from qtrain.ops.recompute import Recomputation

GIB = 2**30
# Each tile decodes the MLP's weights again, which 8,192 tokens hide. The smaller ones are a last resort.
_TILES = (8192, 2048, 512)
_LEAST_OFFLOADED = 2**24  # bytes of a layer's input; less spares little, and a pass that short waits on Python
_USABLE = 0.9  # of the memory that tensors come and go in: the allocator loses some between its blocks
_PINNABLE = 0.8  # of the host's free memory. Pinned pages cannot be swapped, and data and saves need room too


@dataclass(frozen=True)
class MemoryPlan:
    """Counts of layers, first to last: those that offload their input and recompute, recompute, and keep all."""

    offloaded: int
    recomputed: int
    kept: int
    tile: int = _TILES[0]
    is_lean: bool = False  # with no CUDA graph, and the embedding on the host if it can be
    saves_attention: bool = False  # whether the layers that recompute hold attention's result with their input

    def peak(self, estimate: MemoryEstimate) -> int:
        peak = estimate.peak(self.kept, self.recomputed, self.offloaded, self.tile, self.saves_attention)
        return peak - self.is_lean * estimate.spare

    def apply(self, state: ModelState) -> None:
        model = state.model
        offload = ActivationOffload(model.device) if self.offloaded else None
        for index, layer in enumerate(state.parts.layers):
            how = Recomputation(self.tile, offload if index < self.offloaded else None, self.saves_attention)
            layer_state(layer).recomputation = how if index < self.offloaded + self.recomputed else None
        if self.is_lean and can_move_embedding(model):
            model.set_input_embeddings(HostEmbedding(model.get_input_embeddings()))
            torch.cuda.empty_cache()  # or small tensors would split its block, and pin it

    def describe(self, model: Any, estimate: MemoryEstimate) -> str:
        ways = {
            "keep their activations": self.kept,
            "recompute them": self.recomputed,
            "recompute them from inputs offloaded to host memory": self.offloaded,
        }
        first, *rest = [(count, way) for way, count in ways.items() if count]
        parts = [
            f"{first[0]} layers {first[1].replace('them', 'their activations')}",
            *(f"{n} {way}" for n, way in rest),
        ]
        if self.offloaded + self.recomputed and self.saves_attention:
            parts.append("attention is not repeated")
        if self.offloaded + self.recomputed and estimate.tokens > self.tile:
            parts.append(f"the MLP takes {self.tile} tokens at a time")
        if isinstance(model.get_input_embeddings(), HostEmbedding):
            parts.append("the embedding is in host memory")
        return f"{'; '.join(parts)}; about {self.peak(estimate) / GIB:.1f} GiB at the peak"


class Checkpointing:
    """What transformers' gradient checkpointing means in a fused model: recomputing, from the host where that pays."""

    def __init__(self) -> None:
        self._offload: ActivationOffload | None = None
        self._room: int | None = None  # as it first was, since buffers that last take some

    def choose(self, hidden: Tensor, layers: int) -> Recomputation:
        if hidden.nbytes >= _LEAST_OFFLOADED:
            self._room = room_to_offload(hidden.device) if self._room is None else self._room
            # With attention's results, and for two passes at once.
            if 4 * layers * pinned_bytes(hidden.nbytes) <= self._room:
                if not self._offload or self._offload.device != hidden.device:
                    self._offload = ActivationOffload(hidden.device)
                return Recomputation(_TILES[0], self._offload, saves_attention=True)
        return Recomputation(_TILES[0], None, saves_attention=False)


def choose_plan(model: Any, estimate: MemoryEstimate, memory_gib: float | None, least: bool) -> MemoryPlan:
    """With `least`, no layer keeps its activations, and on a GPU all offload their inputs.

    Every rank must call this, and all get one plan: a layer that is recomputed repeats its collectives.
    """
    free = free_bytes(model, estimate.lasting)
    budget = free if memory_gib is None else min(free, memory_gib * GIB)
    ranks = from_every_rank((budget, free, estimate, room_to_offload(model.device)))
    budget, free, estimate, _ = min(ranks, key=lambda rank: rank[0] - rank[2].resident)
    plans = list(fastest_first(estimate, min(rank[3] for rank in ranks), least))
    if plan := next((plan for plan in plans if plan.peak(estimate) <= budget), None):
        return plan

    limit = f"only {free / GIB:.2f} GiB is free" if budget == free else f"memory_gib is {memory_gib}"
    if estimate.lasting > budget:
        need = f"the model and its adapters need {estimate.lasting / GIB:.2f}"
        remedy = "lora_rank, or use a smaller model, or shard this one over more GPUs, or pass --backend stream"
    else:
        need = f"a batch of {estimate.tokens} tokens needs at least {plans[-1].peak(estimate) / GIB:.2f}"
        remedy = "batch_size (a higher grad_accum keeps the update the same) or max_length"
    raise QtrainError(f"{need} GiB, but {limit}. Lower {remedy}")


def fastest_first(estimate: MemoryEstimate, host: int, least: bool) -> Iterator[MemoryPlan]:
    """`host` bytes can be offloaded. A long attention's result spares more time than as many other bytes."""
    layers = len(estimate.layers)
    if estimate.attention_result:
        offloadable = estimate.offloadable(host, saves_attention=True)
        if not least:
            yield from (replace(plan, saves_attention=True) for plan in _keeping_less_and_less(layers, offloadable))
        if not least or offloadable == layers:
            yield MemoryPlan(offloadable, layers - offloadable, 0, saves_attention=True)

    offloadable = estimate.offloadable(host, saves_attention=False)
    if not least:
        yield from _keeping_less_and_less(layers, offloadable)
    yield from _last_resorts(layers, offloadable, estimate.spare > 0)


def _keeping_less_and_less(layers: int, offloadable: int) -> Iterator[MemoryPlan]:
    for kept in range(layers, 0, -1):
        yield MemoryPlan(0, layers - kept, kept)
    for offloaded in range(offloadable):
        yield MemoryPlan(offloaded, layers - offloaded, 0)


def _last_resorts(layers: int, offloadable: int, can_be_lean: bool) -> Iterator[MemoryPlan]:
    """Where memory is this short a pass is long, so it misses a graph less than it would the larger tiles."""
    if can_be_lean:
        yield MemoryPlan(offloadable, layers - offloadable, 0)
    for tile in _TILES:
        yield MemoryPlan(offloadable, layers - offloadable, 0, tile, can_be_lean)


def room_to_offload(device: torch.device) -> int:
    return int(_PINNABLE * room_on_host()) if device.type == "cuda" and not is_integrated(device) else 0


def free_bytes(model: Any, lasting: int) -> float:
    """Counting what the model already holds. `lasting` bytes are allocated once, and leave no gaps."""
    if model.device.type == "cuda":
        room = room_on_gpu(model.device)
        return min(room, lasting + _USABLE * (room - lasting))
    return _USABLE * room_on_host() + sum(map(held_bytes, model.parameters()))
