"""The engine: all that qtrain knows of one optimized model, and all that it has decided for it."""

import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from qtrain.attachments import attached
from qtrain.engine.autotune import choose_compute, why_not_compute
from qtrain.engine.memory_estimate import MemoryEstimate
from qtrain.engine.memory_plan import MemoryPlan, choose_plan
from qtrain.engine.report import Report
from qtrain.errors import QtrainError
from qtrain.fused.model_inputs import ModelInputs
from qtrain.fused.state import LayerState, ModelState, layer_state
from qtrain.layers.matmul.eight_bit import OutlierState
from qtrain.model_parts import language_model_of


@dataclass(eq=False, repr=False)
class Engine(ModelState):
    """`optimize` makes one, and `engine_of` finds it."""

    is_graphed: bool = False  # whether passes will be replayed as CUDA graphs, which autotuning's timing must know

    @property
    def layers(self) -> list[LayerState]:
        return [layer_state(layer) for layer in self.model.model.layers]

    @property
    def compute_setting(self) -> str:
        return self.compute or "auto"

    def report(self) -> Report:
        return Report.of(self.model)

    def set_compute(self, setting: str) -> None:
        """Checks it against the device that the model is on now."""
        compute = None if setting == "auto" else setting
        if reason := compute and why_not_compute(compute, self.model.device):
            raise QtrainError(f"{reason}; use compute exact or auto")
        self.compute = compute

    def autotune(self, inputs: ModelInputs) -> None:
        if choice := choose_compute(self, inputs, self.is_graphed):
            self.compute, finding = choice
            if not dist.is_initialized() or dist.get_rank() == 0:
                print(f"Compute is {self.compute}: {finding}.", file=sys.stderr, flush=True)

    def plan_memory(
        self, tokens: int, longest: int, gathered: int, memory_gib: float | None, least: bool
    ) -> tuple[MemoryPlan, MemoryEstimate]:
        """Choose a plan and follow it. Every rank must call this."""
        is_all_fused = not self.report().unfused_in_layers
        estimate = MemoryEstimate.of(self.model, tokens, is_all_fused, gathered, longest, self.compute)
        plan = choose_plan(self.model, estimate, memory_gib, least)
        plan.apply(self)
        return plan, estimate

    def release_constants(self) -> None:
        """Free what the 8-bit matmuls hold on the device. Their outlier channels stay the same."""
        self._load_outliers(self._outliers())

    def state_dict(self) -> dict[str, Any]:
        """What training has settled, and a resumed run must keep."""
        return {"compute": self.compute_setting, "kept_channels": self._outliers()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set_compute(state["compute"])
        self._load_outliers(state["kept_channels"])

    def _outliers(self) -> list[dict[str, Any]]:
        return [
            {name: known.channels.cpu() for name, known in layer.outliers.items() if known.channels is not None}
            for layer in self.layers
        ]

    def _load_outliers(self, channels: list[dict[str, Any]]) -> None:
        for layer, own in zip(self.layers, channels, strict=True):
            layer.outliers.clear()
            layer.outliers.update({name: OutlierState(known) for name, known in own.items()})


def engine_of(model: nn.Module) -> Engine | None:
    """Inside any wrappers. None unless `optimize` has fused the model."""
    return attached(language_model_of(model), Engine)
