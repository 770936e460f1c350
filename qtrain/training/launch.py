"""Starts Accelerate to suit the settings, and refuses a launch that the trainer cannot serve."""

import logging
import os
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType
from accelerate.tracking import get_available_trackers
from accelerate.utils import parse_flag_from_env

from qtrain.checkpoints.load import default_device, resolve_dtype
from qtrain.errors import QtrainError
from qtrain.training.settings import TrainSettings

_MIXED_PRECISION = {"bfloat16": "bf16", "float16": "fp16", "float32": "no"}


def choose_dtype(settings: TrainSettings) -> str:
    """The setting if there is one, then the launcher's --mixed_precision, then the device's best."""
    if settings.dtype != "auto":
        return settings.dtype
    launched = {"bf16": "bfloat16", "fp16": "float16"}.get(os.environ.get("ACCELERATE_MIXED_PRECISION", ""))
    return launched or str(resolve_dtype(None, _device())).removeprefix("torch.")


def _device() -> torch.device:
    """Accelerate cannot be asked yet: asking starts it, and it must be started with the precision."""
    return torch.device("cpu") if parse_flag_from_env("ACCELERATE_USE_CPU") else default_device()


def start_accelerator(settings: TrainSettings, folder: Path) -> Accelerator:
    if any(parse_flag_from_env(f"ACCELERATE_USE_{name}") for name in ("FSDP", "DEEPSPEED")):
        raise QtrainError("the trainer cannot save a sharded run; launch it without FSDP or DeepSpeed")
    installed = [str(tracker) for tracker in get_available_trackers()]
    if missing := [name for name in settings.trackers if name not in installed]:
        raise QtrainError(f"trackers names {missing[0]}, but those installed are: {', '.join(installed) or 'none'}")
    dtype = choose_dtype(settings)
    if dtype == "float16" and _device().type != "cuda":
        raise QtrainError("dtype is float16, which needs a GPU's loss scaling to train; use float32 or bfloat16")

    # Accumulation is weighted by tokens in `train_step`; Accelerate must not divide the loss again.
    os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = "1"
    accelerator = Accelerator(
        cpu=_device().type == "cpu",
        mixed_precision=_MIXED_PRECISION[dtype],
        log_with=settings.trackers or None,
        project_dir=folder,
    )
    if accelerator.distributed_type == DistributedType.NO and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise QtrainError("the processes are not joined and would train apart; on CPUs, set ACCELERATE_USE_CPU=true")
    if not accelerator.is_main_process:
        logging.getLogger("qtrain").setLevel(logging.ERROR)
    return accelerator
