"""One update. The recipe and the step benchmark both run this."""

import math
from functools import partial
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from qtrain.data.batches import Batch, Step
from qtrain.engine.cuda_graphs import Replay
from qtrain.errors import QtrainError
from qtrain.settings import TrainSettings
from qtrain.training.strategies.ddp import Replicas

AFTER_DIVERGENCE = "Start a run with a lower learning_rate, or with dtype bfloat16 or float32"


class Update(NamedTuple):
    loss: float
    grad_norm: float | None  # None where the float16 loss scaler overflowed and skipped the update


def make_optimizer(settings: TrainSettings, trained: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(trained, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)


def train_step(replicas: Replicas, step: Step, replay: Replay | None = None) -> Update:
    """The loss is the mean over all the step's targets, however they fall into batches and ranks."""
    accelerator = replicas.accelerator
    own_loss = _replay_passes(accelerator, replay, step) if replay else _run_passes(replicas, step)
    loss = accelerator.reduce(own_loss, "mean")
    norm = replicas.update(loss)
    if replay:
        replay.gradients.zero_()
    else:
        replicas.zero_grad()

    # Read only now, so that the GPU never waits for Python.
    mean_loss, grad_norm = float(loss), float(norm)
    if not math.isfinite(mean_loss) or (not math.isfinite(grad_norm) and not accelerator.scaler):
        raise QtrainError(
            f"the loss is {mean_loss} and the gradient's norm {grad_norm}, so training stopped without saving this "
            f"update. {AFTER_DIVERGENCE}"
        )
    return Update(mean_loss, grad_norm if math.isfinite(grad_norm) else None)


def _weight(batch: Batch, step: Step) -> float:
    """Ranks' losses and gradients are averaged, not summed."""
    return batch.targets / step.targets * step.world_size


def _run_passes(replicas: Replicas, step: Step) -> Tensor:
    device = replicas.accelerator.device

    def weighted_loss(batch: Batch, model: nn.Module) -> Tensor:
        return model(**batch.on(device), use_cache=False).loss * _weight(batch, step)

    loss = torch.zeros((), device=device)
    for number, batch in enumerate(step.batches, start=1):
        loss += replicas.backward(partial(weighted_loss, batch), is_last=number == len(step.batches))
    return loss


def _replay_passes(accelerator: Accelerator, replay: Replay, step: Step) -> Tensor:
    loss = torch.zeros((), device=accelerator.device)
    for batch in step.batches:
        weight = torch.full((), _weight(batch, step), device=accelerator.device)
        loss += weight * replay(batch.inputs, accelerator.scaler.scale(weight) if accelerator.scaler else weight)
    if accelerator.num_processes > 1:
        torch.distributed.all_reduce(replay.gradients.div_(accelerator.num_processes))
    return loss
