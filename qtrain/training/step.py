"""One update, and what it needs. The recipe and the step benchmark both run this."""

import contextlib
import math
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedModel

from qtrain.errors import QtrainError
from qtrain.fused.optimize import language_model_of
from qtrain.training.data.batches import Step
from qtrain.training.settings import TrainSettings


class Update(NamedTuple):
    loss: float
    grad_norm: float | None  # None where the float16 loss scaler overflowed and skipped the update


def make_optimizer(model: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)


def set_checkpointing(model: nn.Module, enabled: bool) -> None:
    """Never the reentrant kind, which makes DDP reduce a gradient twice."""
    base: PreTrainedModel = language_model_of(model)
    # transformers renamed these after 5.17.
    prefix = "activation" if hasattr(base, "activation_checkpointing_enable") else "gradient"
    if enabled:
        getattr(base, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
        base.disable_input_require_grads()  # only the reentrant kind needs it, and it costs the first layer a product
    elif any(getattr(module, "gradient_checkpointing", False) for module in base.modules()):
        getattr(base, f"{prefix}_checkpointing_disable")()


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: torch.optim.Optimizer, step: Step, max_grad_norm: float
) -> Update:
    """The loss is the mean over all the step's targets, however they fall into batches and ranks."""
    loss = torch.zeros((), device=accelerator.device)
    for number, batch in enumerate(step.batches, start=1):
        accelerator.sync_gradients = is_last = number == len(step.batches)
        with contextlib.nullcontext() if is_last else accelerator.no_sync(model):
            share = model(**batch.on(accelerator.device), use_cache=False).loss * (batch.targets / step.targets)
            accelerator.backward(share * accelerator.num_processes)  # ranks' gradients are averaged, not summed
        loss += share.detach()

    trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = accelerator.clip_grad_norm_(trained, max_grad_norm or math.inf)
    optimizer.step()
    optimizer.zero_grad()

    # Read only now, so that the GPU never waits for Python. A bad update ends the run, so it is never saved.
    mean_loss, grad_norm = accelerator.reduce(loss, "sum").item(), float(norm)
    if not math.isfinite(mean_loss) or (not math.isfinite(grad_norm) and accelerator.mixed_precision != "fp16"):
        raise QtrainError(
            f"the loss is {mean_loss} and the gradient's norm {grad_norm}, so training stopped without saving this "
            "update. Lower learning_rate, or use dtype bfloat16 or float32"
        )
    return Update(mean_loss, grad_norm if math.isfinite(grad_norm) else None)
