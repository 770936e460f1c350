"""What the swapped forwards read. The engine sets it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from qtrain.attachments import attached
from qtrain.distributed.sequence import Splittable
from qtrain.fused.model_inputs import ModelInputs
from qtrain.layers.matmul.base import Matmul
from qtrain.layers.matmul.eight_bit import OutlierState
from qtrain.ops.offload import ActivationOffload
from qtrain.ops.recompute import Recomputation

QUANT_DTYPES = {"exact": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}  # of each compute mode


@dataclass
class LayerState:
    """Its groups of linears are "qkv", "o", "gate_up" and "down"."""

    recomputation: Recomputation | None = None  # unless it keeps its activations
    outliers: defaultdict[str, OutlierState] = field(default_factory=lambda: defaultdict(OutlierState))
    matmuls: dict[str, type[Matmul]] = field(default_factory=dict)  # of the groups that its last call ran fused


@dataclass(eq=False, repr=False)
class ModelState(Splittable, ABC):
    """Attached to the model and to its backbone."""

    model: Any
    compute: str | None = "exact"  # None until autotuning has chosen, and exact meanwhile
    offload: ActivationOffload | None = None  # if any layer's recomputation uses one

    @abstractmethod
    def autotune(self, inputs: ModelInputs) -> None:
        """Called before each training pass while `compute` is None."""


def layer_state(layer: nn.Module) -> LayerState:
    """A layer that came after `optimize` has none, and gets one that does not last."""
    layer = layer._modules.get("_checkpoint_wrapped_module") or layer  # as torch's activation checkpointing wraps it
    return attached(layer, LayerState) or LayerState()
