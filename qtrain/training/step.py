"""One update. The recipe and the step benchmark both run this."""

import contextlib
import math
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.fused.replay import Replay
from qtrain.training.data.batches import Step
from qtrain.training.settings import TrainSettings


class Update(NamedTuple):
    loss: float
    grad_norm: float | None  # None where the float16 loss scaler overflowed and skipped the update


def make_optimizer(model: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)


def train_step(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    step: Step,
    max_grad_norm: float,
    replay: Replay | None = None,
) -> Update:
    """The loss is the mean over all the step's targets, however they fall into batches and ranks."""
    share = _replay_passes(accelerator, replay, step) if replay else _run_passes(accelerator, model, step)
    loss = accelerator.reduce(share, "sum")
    trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = accelerator.clip_grad_norm_(trained, max_grad_norm or math.inf)
    # A fused optimizer skips the update on this flag, which a scaler sets for itself.
    if optimizer.param_groups[0].get("fused") and not accelerator.scaler:
        getattr(optimizer, "optimizer", optimizer).found_inf = (~(loss + norm).isfinite()).float()  # type: ignore[union-attr]
    optimizer.step()
    if replay:
        replay.gradients.zero_()
    else:
        optimizer.zero_grad()

    # Read only now, so that the GPU never waits for Python.
    mean_loss, grad_norm = loss.item(), float(norm)
    if not math.isfinite(mean_loss) or (not math.isfinite(grad_norm) and not accelerator.scaler):
        raise QtrainError(
            f"the loss is {mean_loss} and the gradient's norm {grad_norm}, so training stopped without saving this "
            "update. Lower learning_rate, or use dtype bfloat16 or float32"
        )
    return Update(mean_loss, grad_norm if math.isfinite(grad_norm) else None)


def _run_passes(accelerator: Accelerator, model: nn.Module, step: Step) -> Tensor:
    loss = torch.zeros((), device=accelerator.device)
    for number, batch in enumerate(step.batches, start=1):
        accelerator.sync_gradients = is_last = number == len(step.batches)
        with contextlib.nullcontext() if is_last else accelerator.no_sync(model):
            share = model(**batch.on(accelerator.device), use_cache=False).loss * (batch.targets / step.targets)
            accelerator.backward(share * accelerator.num_processes)  # ranks' gradients are averaged, not summed
        loss += share.detach()
    return loss


def _replay_passes(accelerator: Accelerator, replay: Replay, step: Step) -> Tensor:
    loss = torch.zeros((), device=accelerator.device)
    for batch in step.batches:
        weight = torch.full((), batch.targets / step.targets, device=accelerator.device)
        loss += weight * replay(batch.inputs, accelerator.scaler.scale(weight) if accelerator.scaler else weight)
    if accelerator.num_processes > 1:
        torch.distributed.all_reduce(replay.gradients)
    return loss
