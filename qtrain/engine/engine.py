"""The engine: all that qtrain knows of one optimized model, and all that it has decided for it."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from qtrain.attachments import attach, attached
from qtrain.distributed.units import gather_as_one_unit
from qtrain.engine.autotune import Tuner, why_not_compute
from qtrain.engine.budget import Budget
from qtrain.engine.graphs.replays import Replays
from qtrain.engine.layer_bytes import LayerSamples
from qtrain.engine.memory_estimate import MemoryEstimate
from qtrain.engine.memory_plan import GIB, Checkpointing, MemoryPlan, choose_plan
from qtrain.engine.report import Report
from qtrain.engine.sampling import sample
from qtrain.errors import QtrainError
from qtrain.fused.causal_lm import backbone_forward, causal_lm_forward
from qtrain.fused.checks import why_not_fused_loss
from qtrain.fused.classifier import classifier_forward
from qtrain.fused.head import swap_head
from qtrain.fused.layer import swap_layer
from qtrain.fused.mix import Mix
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import Fusion, LayerState, ModelState, layer_state
from qtrain.fused.stock import stock_class, unseen_by_users_hooks
from qtrain.fused.swap import swap_forward
from qtrain.layers.matmul.eight_bit import OutlierState
from qtrain.model_parts import ModelParts, is_classifier, language_model_of
from qtrain.ops.recompute import Recomputation


@dataclass(eq=False, repr=False)
class Engine(ModelState):
    """`optimize` makes one, and `engine_of` finds it."""

    graphs: Replays
    tuner: Tuner = field(default_factory=Tuner)
    _budget: Budget | None = None
    _checkpointing: Checkpointing = field(default_factory=Checkpointing)

    @classmethod
    def install(cls, parts: ModelParts, fusion: Fusion) -> Self:
        engine, layers = cls(parts, fusion, Replays()), parts.layers
        for module in (parts.model, *parts.backbones):
            attach(module, engine)
        if is_classifier(parts.model):
            swap_forward(parts.model, classifier_forward, _apply=_apply)
        else:
            swap_forward(parts.model, causal_lm_forward, _apply=_apply, _sample=sample)
            swap_head(parts.head)
            gather_as_one_unit(parts.head)
        for module in parts.backbones:
            swap_forward(module, backbone_forward, _apply=_apply)
        kinds = {index: kind for kind in fusion.kinds for index in kind.indices}
        for index, layer in enumerate(layers):
            kind = kinds.get(index)
            attach(layer, LayerState(kind.leaves, kind.is_llama, index) if kind else LayerState())
            swap_layer(layer)
            gather_as_one_unit(layer)
        return engine

    @property
    def layers(self) -> list[LayerState]:
        return [layer_state(layer) for layer in self.parts.layers]

    @property
    def mix(self) -> Mix:
        return self.tuner.mix if self.compute == "auto" else Mix(self.compute)

    def report(self) -> Report:
        return Report.of(self)

    def set_compute(self, compute: str) -> None:
        """Checks it against the device that the model is on now. "auto" starts afresh."""
        if reason := why_not_compute(compute, self.model.device):
            raise QtrainError(f"{reason}; use compute exact or auto")
        self.compute, self.tuner = compute, Tuner()

    def autotune(self, run: Pass, decode: Callable[[], Any]) -> None:
        if not self.tuner.is_due:
            return
        before = None if self.tuner.speedup is None else self.mix
        self.graphs.make_room(run)
        if choice := unseen_by_users_hooks(self.model, lambda: self.tuner.tune(run, decode)):
            if self.mix != before and (not dist.is_initialized() or dist.get_rank() == 0):
                moment = f"After {self.tuner.passes} passes, compute" if before else "Compute"
                tqdm.write(f"{moment} is {choice}.", sys.stderr)  # clear of any progress bar
            if self.tuner.has_given_up:
                self.compute = "exact"

    def count_pass(self) -> None:
        self.tuner.count_pass()

    def set_budget(self, memory_gib: float | None) -> None:
        if self._budget:
            self._budget.release()
        self._budget = None if memory_gib is None else Budget(self, memory_gib)

    def set_graphs(self, are_on: bool, memory_gib: float | None) -> None:
        self.graphs.restart(are_on, (memory_gib or math.inf) * GIB)

    def plan_pass(self, run: Pass) -> None:
        if self._budget:
            self._budget.follow(run)

    def checkpointing(self, hidden: Tensor) -> Recomputation | None:
        return None if self._budget else self._checkpointing.choose(hidden, len(self.parts.layer_list))

    def estimate_memory(self, tokens: int, longest: int = 0, gathered: int = 0, length: int = 0) -> MemoryEstimate:
        return MemoryEstimate.of(self.parts, LayerSamples(self).layers(longest, length), tokens, gathered)

    def plan_memory(
        self, rows: int, length: int, longest: int, gathered: int, memory_gib: float | None, least: bool
    ) -> tuple[MemoryPlan, MemoryEstimate]:
        """Choose a plan and follow it. Every rank must call this."""
        estimate = self.estimate_memory(rows * length, longest, gathered, length)
        plan = choose_plan(self.model, estimate, memory_gib, least)
        plan.apply(self)
        return plan, estimate

    def release_constants(self) -> None:
        """Free what the 8-bit matmuls hold on the device, and offloading on the host. Outliers stay the same."""
        self._checkpointing = Checkpointing()
        if self._budget:
            self._budget.release()
        self._load_outliers(self._outliers())

    def state_dict(self) -> dict[str, Any]:
        """What training has settled, and a resumed run must keep."""
        return {"compute": self.compute, "kept_channels": self._outliers(), "tuner": self.tuner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The first checkpoints of version 1 have no tuner, and hold its one choice as `compute`."""
        self.set_compute(state["compute"])
        if "tuner" in state:
            self.tuner = Tuner.from_state_dict(state["tuner"])
        self._load_outliers(state["kept_channels"])

    def _outliers(self) -> list[dict[str, Any]]:
        return [
            {name: known.channels.cpu() for name, known in layer.outliers.items() if known.channels is not None}
            for layer in self.layers
        ]

    def _load_outliers(self, channels: list[dict[str, Any]]) -> None:
        self.graphs.forget()
        for layer, own in zip(self.layers, channels, strict=True):
            layer.outliers.clear()
            layer.matmuls.clear()  # which hold the old ones
            layer.outliers.update({name: OutlierState(known) for name, known in own.items()})


def _apply(module: Any, *args: Any, **kwargs: Any) -> Any:
    """`to` and every cast come through here. The graphs' memory must not stay behind."""
    if engine := attached(module, Engine):
        engine.graphs.release()
    return stock_class(module.__class__)._apply(module, *args, **kwargs)


def engine_of(model: nn.Module) -> Engine | None:
    """Inside any wrappers. None unless `optimize` has fused the model."""
    return attached(language_model_of(model), Engine)


def packs(model: nn.Module) -> bool:
    """Whether documents that share a row stay apart in it."""
    return bool((engine := engine_of(model)) and engine.report().packs)


def fuses_loss(model: nn.Module) -> bool:
    return bool((engine := engine_of(model)) and not why_not_fused_loss(engine, {}))


def require_next_token_loss(model: nn.Module) -> None:
    """Our batches' labels are their inputs."""
    if (engine := engine_of(model)) and not engine.fusion.shifts_labels:
        raise QtrainError(
            f"{type(engine.model).__name__} takes each label for its own position's target, not the next token's, so "
            "it would learn to copy its input. Train it in a loop of your own, with shifted labels"
        )
