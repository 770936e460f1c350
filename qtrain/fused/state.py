"""How each fused layer computes, and what it does with its activations."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.layers.matmul.eight_bit import OutlierState
from qtrain.ops.offload import ActivationOffload
from qtrain.ops.recompute import Recomputation
from qtrain_kernels.runtime import gpu_info

QUANT_DTYPES = {"exact": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_LEAST_CAPABILITY = {"exact": (0, 0), "int8": (8, 0), "fp8": (8, 9)}


@dataclass
class Policy:
    """Each layer has one, and so has the model."""

    compute: str = "exact"
    calibrations: defaultdict[str, OutlierState] = field(default_factory=lambda: defaultdict(OutlierState))
    recomputation: Recomputation | None = None  # a layer's, unless it keeps its activations
    offload: ActivationOffload | None = None  # the model's, if any layer offloads
    is_graphed: bool = False  # whether passes will run as CUDA graphs


def policy_of(layer: nn.Module) -> Policy:
    layer = getattr(layer, "_checkpoint_wrapped_module", layer)  # as Accelerate's FSDP2 checkpointing wraps it
    return vars(layer).setdefault("_qtrain_policy", Policy())


def why_not_compute(compute: str, device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := gpu_info(device).capability) < (least := _LEAST_CAPABILITY[compute]):
        return "{} needs compute capability {}.{}, and this GPU has {}.{}".format(compute, *least, *capability)
    return None


def set_compute(language_model: Any, compute: str) -> None:
    """With "auto" the layers are exact until the first training batch has been tried both ways."""
    settled = "exact" if compute == "auto" else compute
    if reason := why_not_compute(settled, language_model.device):
        raise QtrainError(f"{reason}; use compute exact or auto")
    policy_of(language_model).compute = compute
    for layer in language_model.model.layers:
        policy_of(layer).compute = settled


def release_constants(model: nn.Module) -> None:
    """Free what the 8-bit matmuls hold on the device. The channels that they keep stay the same."""
    for module in model.modules():
        calibrations = policy_of(module).calibrations if "_qtrain_policy" in vars(module) else {}
        for name, known in calibrations.items():
            calibrations[name] = OutlierState(None if known.channels is None else known.channels.cpu())


def compute_state(language_model: Any) -> dict[str, Any]:
    """What training has settled, and a resumed run must keep."""
    channels: list[dict[str, Tensor]] = [
        {
            name: known.channels.cpu()
            for name, known in policy_of(layer).calibrations.items()
            if known.channels is not None
        }
        for layer in language_model.model.layers
    ]
    return {"compute": policy_of(language_model).compute, "kept_channels": channels}


def restore_compute_state(language_model: Any, state: dict[str, Any]) -> None:
    set_compute(language_model, state["compute"])
    for layer, channels in zip(language_model.model.layers, state["kept_channels"], strict=True):
        policy_of(layer).calibrations.update({name: OutlierState(outliers) for name, outliers in channels.items()})
