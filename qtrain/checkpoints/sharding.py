"""Refuses the ways of sharding, in a user's own loop, that would spoil a model's weights."""

import sys

from accelerate.utils import is_torch_version, parse_choice_from_env, parse_flag_from_env
from torch import nn

from qtrain.errors import QtrainError


def refuse_zero_init() -> None:
    """Inside it, every new module's parameters are cast, partitioned and left empty."""
    if getattr(sys.modules.get("deepspeed.runtime.zero.partition_parameters"), "zero_init_context", 0):
        raise QtrainError(
            "deepspeed.zero.Init is active, and would partition weights before they are ready. Call qtrain.load and "
            "qtrain.optimize outside it; ZeRO-3 shards the model when training starts"
        )


def refuse_old_fsdp(model: nn.Module) -> None:
    """Of the launch, for a model that Accelerate will shard. Older ones take every parameter for floats: they ask for
    its gradient, and under mixed precision would round packed words as if they were numbers."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP") or all(x.is_floating_point() for x in model.parameters()):
        return
    if parse_choice_from_env("FSDP_VERSION", "1") != "2":
        raise QtrainError("FSDP1 cannot shard packed weights; set fsdp_version to 2")
    if is_torch_version("<", "2.13"):
        raise QtrainError(
            "before torch 2.13, Accelerate's FSDP2 cannot shard packed weights. Upgrade torch, launch with ZeRO-3, or "
            "use qtrain train, which shards them itself"
        )
