"""Chooses, layer by layer, the fastest way to hold a pass's activations that fits in memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from qtrain.distributed.agreement import from_every_rank
from qtrain.distributed.units import held_bytes
from qtrain.engine.free_memory import is_integrated, room_on_gpu, room_on_host
from qtrain.engine.host_embedding import HostEmbedding, can_move_embedding
from qtrain.engine.memory_estimate import Footprint
from qtrain.errors import QtrainError
from qtrain.fused.state import policy_of
from qtrain.ops.offload import Parking
from qtrain.ops.recompute import Recomputation

GIB = 2**30
# Each tile decodes the MLP's weights again, which 8,192 tokens hide. The smaller ones are a last resort.
_TILES = (8192, 2048, 512)
_USABLE = 0.9  # of the memory that tensors come and go in: the allocator loses some between its blocks


@dataclass(frozen=True)
class MemoryPlan:
    """From the first layer to the last: those that park their input and recompute, recompute, and keep everything."""

    parked: int
    recomputed: int
    kept: int
    tile: int = _TILES[0]
    is_lean: bool = False  # with no CUDA graph, and the embedding on the host if it can be
    saves_attention: bool = False  # whether the layers that recompute hold attention's result with their input

    def peak(self, footprint: Footprint) -> int:
        peak = footprint.peak(self.kept, self.recomputed, self.parked, self.tile, self.saves_attention)
        return peak - self.is_lean * footprint.spare

    def apply(self, model: Any) -> None:
        policy_of(model).parking = parking = Parking(model.device) if self.parked else None
        for index, layer in enumerate(model.model.layers):
            how = Recomputation(self.tile, parking if index < self.parked else None, self.saves_attention)
            policy_of(layer).recomputation = how if index < self.parked + self.recomputed else None
        if self.is_lean and can_move_embedding(model):
            model.model.embed_tokens = HostEmbedding(model.model.embed_tokens)
            torch.cuda.empty_cache()  # or small tensors would split its block, and pin it

    def describe(self, model: Any, footprint: Footprint) -> str:
        ways = {
            "keep their activations": self.kept,
            "recompute them": self.recomputed,
            "recompute them from inputs parked in host memory": self.parked,
        }
        first, *rest = [(count, way) for way, count in ways.items() if count]
        parts = [
            f"{first[0]} layers {first[1].replace('them', 'their activations')}",
            *(f"{n} {way}" for n, way in rest),
        ]
        if self.parked + self.recomputed and self.saves_attention:
            parts.append("attention is not repeated")
        if self.parked + self.recomputed and footprint.tokens > self.tile:
            parts.append(f"the MLP takes {self.tile} tokens at a time")
        if isinstance(model.model.embed_tokens, HostEmbedding):
            parts.append("the embedding is in host memory")
        return f"{'; '.join(parts)}; about {self.peak(footprint) / GIB:.1f} GiB at the peak"


def choose_plan(model: Any, footprint: Footprint, memory_gib: float | None, least: bool) -> MemoryPlan:
    """With `least`, no layer keeps its activations, and on a GPU all park their inputs.

    Every rank must call this, and all get one plan: a layer that is recomputed repeats its collectives.
    """
    free = _free_bytes(model, footprint.lasting)
    budget = free if memory_gib is None else min(free, memory_gib * GIB)
    # The host's allocator rounds pinned buffers up to a power of two.
    host = room_on_host() // 2 if model.device.type == "cuda" and not is_integrated(model.device) else 0
    ranks = from_every_rank((budget, free, footprint, host))
    budget, free, footprint, _ = min(ranks, key=lambda rank: rank[0] - rank[2].resident)
    plans = list(_fastest_first(len(model.model.layers), footprint, min(rank[3] for rank in ranks), least))
    if plan := next((plan for plan in plans if plan.peak(footprint) <= budget), None):
        return plan

    limit = f"only {free / GIB:.2f} GiB is free" if budget == free else f"memory_gib is {memory_gib}"
    if footprint.lasting > budget:
        need = f"the model and its adapters need {footprint.lasting / GIB:.2f}"
        remedy = "lora_rank, or use a smaller model, or shard this one over more GPUs, or pass --backend stream"
    else:
        need = f"a batch of {footprint.tokens} tokens needs at least {plans[-1].peak(footprint) / GIB:.2f}"
        remedy = "batch_size (a higher grad_accum keeps the update the same) or max_length"
    raise QtrainError(f"{need} GiB, but {limit}. Lower {remedy}")


def _fastest_first(layers: int, footprint: Footprint, host: int, least: bool) -> Iterator[MemoryPlan]:
    """`host` is the bytes that can be parked. A long attention's result spares more time than as many other bytes."""
    if footprint.attention_result:
        parkable = min(layers, host // footprint.saved_to_recompute(saves_attention=True))
        if not least:
            yield from (replace(plan, saves_attention=True) for plan in _keeping_less_and_less(layers, parkable))
        if not least or parkable == layers:
            yield MemoryPlan(parkable, layers - parkable, 0, saves_attention=True)

    parkable = min(layers, host // footprint.saved_to_recompute(saves_attention=False))
    if not least:
        yield from _keeping_less_and_less(layers, parkable)
    yield from _last_resorts(layers, parkable, footprint.spare > 0)


def _keeping_less_and_less(layers: int, parkable: int) -> Iterator[MemoryPlan]:
    for kept in range(layers, 0, -1):
        yield MemoryPlan(0, layers - kept, kept)
    for parked in range(parkable):
        yield MemoryPlan(parked, layers - parked, 0)


def _last_resorts(layers: int, parkable: int, can_be_lean: bool) -> Iterator[MemoryPlan]:
    """Where memory is this short a pass is long, so it misses a graph less than it would the larger tiles."""
    if can_be_lean:
        yield MemoryPlan(parkable, layers - parkable, 0)
    for tile in _TILES:
        yield MemoryPlan(parkable, layers - parkable, 0, tile, can_be_lean)


def _free_bytes(model: Any, lasting: int) -> float:
    """Counting what the model already holds. `lasting` bytes are allocated once, and leave no gaps."""
    if model.device.type == "cuda":
        room = room_on_gpu(model.device)
        return min(room, lasting + _USABLE * (room - lasting))
    return _USABLE * room_on_host() + sum(map(held_bytes, model.parameters()))
