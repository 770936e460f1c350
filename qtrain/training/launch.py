"""Starts Accelerate to suit the settings, and refuses a launch that the trainer cannot serve."""

import logging
import os
from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers
from accelerate.utils import parse_flag_from_env, patch_environment

from qtrain.checkpoints.load import default_device, resolve_dtype
from qtrain.distributed.agreement import failing_together
from qtrain.errors import QtrainError
from qtrain.settings import TrainSettings
from qtrain.training.strategies.base import Strategy
from qtrain.training.strategies.ddp import Ddp
from qtrain.training.strategies.fsdp import Fsdp
from qtrain.training.strategies.zero import Zero

logger = logging.getLogger(__name__)

_MIXED_PRECISION = {"bfloat16": "bf16", "float16": "fp16", "float32": "no"}
_PARALLELISMS = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
_PATIENCE = timedelta(minutes=30)  # NCCL's 10 would not outlast another machine's download


def choose_dtype(settings: TrainSettings) -> str:
    """The setting if there is one, then the launcher's --mixed_precision, then the device's best."""
    if settings.dtype != "auto":
        return settings.dtype
    launched = {"bf16": "bfloat16", "fp16": "float16"}.get(os.environ.get("ACCELERATE_MIXED_PRECISION", ""))
    return launched or str(resolve_dtype(None, _device())).removeprefix("torch.")


def _device() -> torch.device:
    """Accelerate cannot be asked yet: asking starts it, and it must be started with the precision."""
    return torch.device("cpu") if parse_flag_from_env("ACCELERATE_USE_CPU") else default_device()


def start(settings: TrainSettings) -> Strategy:
    """Join the processes, in the kind of parallelism that the launcher asked for.

    They are joined before anything is checked: one that had stopped by then would leave the others waiting for it.
    """
    uses = {name: parse_flag_from_env(f"ACCELERATE_USE_{name}") for name in _PARALLELISMS}
    accelerator = _start_accelerator(settings)
    with failing_together():
        if uses["MEGATRON_LM"] or uses["PARALLELISM_CONFIG"]:
            raise QtrainError("the trainer runs under DDP, FSDP2 or DeepSpeed; to split rows, pass --sequence_parallel")
        if (uses["FSDP"] or uses["DEEPSPEED"]) and not torch.distributed.is_initialized():
            raise QtrainError("FSDP2 and DeepSpeed need processes started by accelerate launch")
        for name in ("shard_over", "sequence_parallel", "expert_parallel"):
            if accelerator.num_processes % (size := getattr(settings, name) or 1):
                raise QtrainError(
                    f"{name} is {size}, which does not divide the number of processes, {accelerator.num_processes}; "
                    "accelerate launch sets that with --num_processes"
                )
        if uses["DEEPSPEED"] and settings.expert_parallel > 1:
            raise QtrainError("DeepSpeed would mix up the processes' experts; use expert_parallel under DDP or FSDP2")
        installed = [str(tracker) for tracker in get_available_trackers()]
        if missing := [name for name in settings.trackers if name not in installed]:
            raise QtrainError(f"trackers names {missing[0]}, but those installed are: {', '.join(installed) or 'none'}")
        if uses["FSDP"]:
            return Fsdp(accelerator, settings.max_grad_norm, settings.shard_over)
        if settings.shard_over:
            raise QtrainError("shard_over is for FSDP2; launch with its configuration, or pass --shard_over null")
        return (Zero if uses["DEEPSPEED"] else Ddp)(accelerator, settings.max_grad_norm)


def _start_accelerator(settings: TrainSettings) -> Accelerator:
    dtype = choose_dtype(settings)
    if dtype == "float16" and _device().type != "cuda":
        raise QtrainError("dtype is float16, which needs a GPU's loss scaling to train; use float32 or bfloat16")

    # Accumulation is weighted by tokens in `train_step`; Accelerate must not divide the loss again.
    os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = "1"
    shares_gpus = _device().type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count()
    backend = "gloo" if shares_gpus or _device().type == "cpu" else "nccl"
    joining = InitProcessGroupKwargs(backend=backend, timeout=_PATIENCE)
    # Accelerate only joins the processes; `Fsdp` and `Zero` do the sharding.
    with patch_environment(**{f"ACCELERATE_USE_{name}": "false" for name in _PARALLELISMS}):
        accelerator = Accelerator(
            cpu=_device().type == "cpu",
            mixed_precision=_MIXED_PRECISION[dtype],
            kwargs_handlers=[joining] if "LOCAL_RANK" in os.environ else None,
        )
    if accelerator.num_processes < int(os.environ.get("WORLD_SIZE", 1)):
        raise QtrainError("the processes are not joined and would train apart; start them with accelerate launch")
    if not accelerator.is_main_process:
        logging.getLogger("qtrain").setLevel(logging.ERROR)
    if shares_gpus:
        logger.warning("There are more processes than GPUs, which NCCL refuses, so they talk over the slower gloo.")
    return accelerator
