"""Whether a run adapts the routed experts, and under which names PEFT adapts exactly what is meant."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn
from transformers import PreTrainedModel

from qtrain.checkpoints.text_model import text_modules, towers
from qtrain.distributed.agreement import from_every_rank
from qtrain.engine.free_memory import room_on_gpu, room_on_host
from qtrain.engine.memory_plan import GIB
from qtrain.engine.placement import Placement
from qtrain.errors import QtrainError
from qtrain.layers.experts.stacks import is_experts, projection_names, projection_shape
from qtrain.settings import TrainSettings
from qtrain.training.strategies.base import MOST_REPLICATED, Strategy

logger = logging.getLogger(__name__)

_BYTES_PER_PARAMETER = 20  # in float32: the weight, its summed gradient, one pass's, and AdamW's two moments
_SHARE = 2 / 3  # of what the base leaves free; the rest is for the batch


def least_room(device: torch.device, memory_gib: float | None) -> float:
    """The bytes that every rank has for a model. They must all call this, and before they load it."""
    free = room_on_gpu(device) if device.type == "cuda" else room_on_host()
    return min(from_every_rank(min(free, (memory_gib or math.inf) * GIB)))


def choose_experts(base: PreTrainedModel, settings: TrainSettings, strategy: Strategy, room: float) -> bool | None:
    """What `adapt_experts` comes to. Ranks that are given the same `room` choose alike."""
    if settings.adapt_experts is not None or not (experts := routed_experts(base)):
        return settings.adapt_experts
    if reason := settings.why_not_experts():
        logger.warning(f"The experts get no adapters, since {reason}.")
        return False

    shapes = [projection_shape(part, name) for part in experts.values() for name in projection_names(part)]
    trained = settings.lora_rank * sum(count * (outputs + inputs) for count, outputs, inputs in shapes)
    shards, whole = strategy.shards if settings.expert_parallel == 1 else 1, _BYTES_PER_PARAMETER * trained
    needed = whole if whole <= MOST_REPLICATED * room else whole / shards
    spare = max(_SHARE * (room - _bytes_on(strategy.accelerator.device, base, settings.backend) / shards), 0)
    if needed > spare:
        logger.warning(
            f"The experts get no adapters, since those would take {needed / GIB:.2f} GiB and {spare / GIB:.2f} can be "
            "spared. Lower lora_rank, or pass --adapt_experts to try all the same."
        )
    return needed <= spare


def routed_experts(base: PreTrainedModel) -> dict[str, Any]:
    return {path: module for path, module in text_modules(base).items() if is_experts(module)}


def expert_parameters(base: PreTrainedModel, settings: TrainSettings) -> list[str] | None:
    """As `target_parameters`."""
    experts = routed_experts(base)
    if settings.adapt_experts and not experts:
        raise QtrainError(f"adapt_experts is true, but {base.config.model_type} has no experts that qtrain can adapt")
    if settings.why_not_experts():
        return None
    names = {path if towers(base) else path.rpartition(".")[2]: part for path, part in experts.items()}
    return [f"{path}.{name}" for path, part in names.items() for name in projection_names(part)] or None


def beside_experts(paths: Collection[str], modules: Mapping[str, nn.Module]) -> list[str]:
    """These layers by their parents' names and their own, if that tells them from the other `modules`.

    PEFT would take a bare `down_proj` for the experts' too.
    """
    ends = {".".join(path.split(".")[-2:]) for path in paths}
    found = {path for path in modules if ".".join(path.split(".")[-2:]) in ends}
    return sorted(ends if found == set(paths) else paths)


def mistaken_for_experts(base: PreTrainedModel, paths: Collection[str]) -> list[str]:
    """The linear layers that PEFT cannot adapt. Before 0.22 it takes any `up_proj` in some families for an expert's."""
    linears = [path for path in paths if isinstance(base.get_submodule(path), nn.Linear)]
    config = LoraConfig(target_modules=linears)
    try:
        convert_peft_config_for_transformers(config, base, None)
    except ValueError as error:
        raise QtrainError("PEFT takes these layers for the experts' own; install peft 0.22 or later") from error
    return [path for path in linears if path not in (config.target_modules or ())]


def _bytes_on(device: torch.device, base: PreTrainedModel, backend: str) -> int:
    hosted = Placement.choose(base, backend, None, device).on_host if device.type == "cuda" else set()
    elsewhere = {weight for layer in hosted for weight in layer.parameters()}
    return sum(weight.nbytes for weight in base.parameters() if weight not in elsewhere)
