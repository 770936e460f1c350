"""One update. The recipe and the step benchmark both run this."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qtrain.data.batches import Batch, Step
from qtrain.errors import QtrainError
from qtrain.fused.causal_lm import LESSON
from qtrain.model_parts import language_model_of
from qtrain.settings import TrainSettings
from qtrain.training.strategies.base import Strategy
from qtrain.training.teacher import Teacher

_SCALE = "learning_rate_scale"
AFTER_DIVERGENCE = "Start a run with a lower learning_rate, or with dtype bfloat16 or float32"


class Update(NamedTuple):
    loss: float
    grad_norm: float | None  # None where the float16 loss scaler overflowed and skipped the update


def make_optimizer(settings: TrainSettings, model: nn.Module, trained: list[nn.Parameter]) -> torch.optim.Optimizer:
    """Its groups keep the weights' order, by which a checkpoint holds their moments."""
    base, rate = language_model_of(model), settings.embedding_learning_rate
    tables = (base.get_input_embeddings(), base.get_output_embeddings()) if rate else ()
    scales = {weight: rate / settings.learning_rate for table in tables for weight in table.parameters() if rate}
    if rate and not any(weight in scales for weight in trained):
        raise QtrainError("embedding_learning_rate is set, but nothing in the embedding or the head is trained")
    runs = itertools.groupby(trained, lambda weight: scales.get(weight, 1.0))
    groups = [{"params": list(weights), _SCALE: scale} for scale, weights in runs]
    return torch.optim.AdamW(groups, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get(_SCALE, 1.0)  # which the first checkpoints of version 1 lack


def train_step(strategy: Strategy, step: Step, teacher: Teacher | None = None) -> Update:
    """The loss is the mean over all the step's targets, however they fall into batches and ranks."""
    accelerator = strategy.accelerator
    loss = accelerator.reduce(_run_passes(strategy, step, teacher), "mean")
    norm = strategy.update(loss)
    strategy.zero_grad()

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


def _run_passes(strategy: Strategy, step: Step, teacher: Teacher | None) -> Tensor:
    device = strategy.accelerator.device

    def weighted_loss(batch: Batch, model: nn.Module) -> Tensor:
        inputs = batch.on(device)
        lesson = {LESSON: partial(teacher.lesson, inputs)} if teacher else {}
        return model(**inputs, **lesson, use_cache=False).loss * _weight(batch, step)

    loss = torch.zeros((), device=device)
    for number, batch in enumerate(step.batches, start=1):
        loss += strategy.backward(partial(weighted_loss, batch), is_last=number == len(step.batches))
    return loss
