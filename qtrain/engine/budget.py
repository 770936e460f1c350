"""A memory budget in any loop. Its batches are known only as they come, so each size gets its own plan."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from qtrain.distributed.agreement import largest_of
from qtrain.distributed.experts import expert_group_of
from qtrain.distributed.units import held_bytes, is_sharded
from qtrain.engine.layer_bytes import LayerSamples
from qtrain.engine.memory_estimate import MemoryEstimate, gathered_bytes
from qtrain.engine.memory_plan import GIB, MemoryPlan, fastest_first, free_bytes, room_to_offload
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import ModelState
from qtrain.layers.experts.stacks import is_experts
from qtrain_kernels.sizes import ceil_div, rounded_up

_PLANS_PER_DOUBLING = 16


class Budget:
    """Make it before the model is sharded."""

    def __init__(self, state: ModelState, gib: float) -> None:
        self._state, self._gib, self._gathered = state, gib, gathered_bytes(state.model)
        self._plans: dict[tuple[int, int, int], MemoryPlan] = {}
        self._followed: MemoryPlan | None = None
        self._was_exceeded = False
        self._experts = next(filter(is_experts, state.model.modules()), None)  # which may be shared out later

    def follow(self, run: Pass) -> None:
        """Every rank must make the first call. Ranks that exchange anything within a layer plan alike."""
        rows, length = run.shape
        if run.documents and run.documents.prefixes:  # what mixes tokens holds their copies too
            length = len(run.documents.prefixes.sources)
        longest = run.documents.max_seqlen if run.documents else length
        own_length = ceil_div(length, run.split.size if run.split else 1)
        size: Any = rows, rounded_up(own_length, _PLANS_PER_DOUBLING), rounded_up(longest, _PLANS_PER_DOUBLING)
        if self._experts is not None and (group := expert_group_of(self._experts)):
            size = tuple(map(int, largest_of(size, self._state.model.device, group.exchange.group)))
        if size not in self._plans:
            self._plans[size] = self._plan(*size)
        if self._plans[size] != self._followed:
            self._followed = self._plans[size]
            self._followed.apply(self._state)

    def release(self) -> None:
        """Leave the plan, and with it any buffers on the host. The next pass takes one up again."""
        self._followed = None
        MemoryPlan(0, 0, len(self._state.parts.layers)).apply(self._state)

    def _plan(self, rows: int, length: int, longest: int) -> MemoryPlan:
        samples, resident, free, host = self._measured
        estimate = MemoryEstimate.of(self._state.parts, samples.layers(longest, length), rows * length)
        estimate = replace(estimate, resident=resident, spare=0)  # the embedding is not ours to move
        for plan in fastest_first(estimate, host, least=False):
            if plan.peak(estimate) <= min(self._gib * GIB, free):
                return plan

        if not self._was_exceeded:  # an estimate is no reason to end a run that may have gone far
            limit = f"memory_gib is {self._gib}" if self._gib * GIB < free else f"only {free / GIB:.2f} GiB is free"
            warnings.warn(
                f"A batch of about {estimate.tokens} tokens needs {plan.peak(estimate) / GIB:.2f} GiB, but {limit}. It "
                "runs in as little as it can; lower the batch size or the length.",
                stacklevel=2,
            )
        self._was_exceeded = True
        return plan

    @cached_property
    def _measured(self) -> tuple[LayerSamples, int, int, int]:
        """The layers; and of the ranks that are worst off, the bytes that are resident, free, and can be offloaded."""
        samples, model = LayerSamples(self._state), self._state.model
        gathered = self._gathered * any(map(is_sharded, model.parameters()))
        resident = MemoryEstimate.of(self._state.parts, samples.layers(), 0, gathered).resident
        free = free_bytes(model, resident) - _held_by_others(model)
        host = room_to_offload(model.device) // 2  # for two passes at once
        most, least_free, least_host = largest_of([resident, -free, -host], model.device)
        return samples, int(most), int(-least_free), int(-least_host)


def _held_by_others(model: Any) -> int:
    """On its GPU, as by a reference model."""
    if model.device.type != "cuda":
        return 0
    own = sum(held_bytes(weight) for weight in model.parameters() if weight.device == model.device)
    return max(0, torch.cuda.memory_allocated(model.device) - own)
