"""What a checkpoint holds besides the adapter, so that a resumed run makes the very same updates."""

import pickle
from pathlib import Path

import torch
from torch import Tensor, nn

from qtrain.checkpoints.skeleton import language_model_of
from qtrain.distributed.agreement import from_every_rank
from qtrain.distributed.replicas import Replicas
from qtrain.errors import QtrainError
from qtrain.fused.optimize import is_optimized
from qtrain.fused.policy import compute_state, restore_compute_state
from qtrain.training.run_folder import FORMAT_VERSION, STATE_FILE, check_version


def capture_state(replicas: Replicas, model: nn.Module, step: int, data: str) -> dict:
    """Every rank must call this. `data` is the examples' fingerprint; their order and the rate follow from `step`."""
    accelerator, generators = replicas.accelerator, {"cpu": torch.get_rng_state()}
    if accelerator.device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(accelerator.device)
    return {
        "format_version": FORMAT_VERSION,
        "step": step,
        "data": data,
        "optimizer": replicas.optimizer_state(),
        "scaler": accelerator.scaler.state_dict() if accelerator.scaler else None,
        "generators": from_every_rank(generators),
        "compute": from_every_rank(compute_state(language_model_of(model))) if is_optimized(model) else None,
    }


def read_state(checkpoint: Path, data: str, processes: int) -> dict:
    path = checkpoint / STATE_FILE
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise QtrainError(f"{path} is missing or damaged; remove {checkpoint.name} to use the one before") from error
    check_version(state.get("format_version"), path)
    if state["data"] != data:
        raise QtrainError(f"cannot resume {checkpoint}: the training data is not what it was")
    if (ranks := len(state["generators"])) != processes:
        raise QtrainError(f"cannot resume {checkpoint} on {processes} processes: it ran on {ranks}")
    return state


def restore_state(replicas: Replicas, model: nn.Module, state: dict) -> None:
    accelerator = replicas.accelerator
    replicas.load_optimizer_state(state["optimizer"])
    if accelerator.scaler and state["scaler"]:
        accelerator.scaler.load_state_dict(state["scaler"])
    if state["compute"]:
        restore_compute_state(language_model_of(model), state["compute"][accelerator.process_index])
    generators: dict[str, Tensor] = state["generators"][accelerator.process_index]
    torch.set_rng_state(generators["cpu"])
    if accelerator.device.type == "cuda" and "cuda" in generators:
        torch.cuda.set_rng_state(generators["cuda"], accelerator.device)
