"""Decides how a run's passes use memory and whether they are replayed, and hands the model to Accelerate."""

import logging
import time
from typing import NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn

from qtrain.errors import QtrainError
from qtrain.fused.footprint import Footprint
from qtrain.fused.memory_plan import choose_plan
from qtrain.fused.optimize import is_optimized, language_model_of, unfused_parts
from qtrain.fused.policy import policy_of
from qtrain.fused.rehearsal import rehearse
from qtrain.fused.replay import Replay, obstacle_to_replay
from qtrain.training.settings import TrainSettings
from qtrain.training.step import make_optimizer
from qtrain_kernels.runtime import uses_triton

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    replay: Replay | None


def prepare(accelerator: Accelerator, adapted: nn.Module, settings: TrainSettings, rows: int, length: int) -> Prepared:
    """For batches of at most `rows` by `length` tokens."""
    plan = _plan_memory(adapted.train(), settings, rows * length)
    obstacle = obstacle_to_replay(adapted, rows * length)
    if not obstacle and not settings.cuda_graphs:
        obstacle = "cuda_graphs is false"
    if not obstacle and not settings.packing:
        obstacle = "only packed batches have a fixed shape"
    # Ranks plan for their own free memory, but must reduce their gradients in the same way.
    obstacle = next(filter(None, gather_object([obstacle])), None)
    logger.info(f"Plan: {plan}. CUDA graphs are {f'off: {obstacle}' if obstacle else 'on'}.")

    if is_optimized(adapted) and uses_triton(accelerator.device):
        started = time.perf_counter()
        with accelerator.autocast():
            rehearse(language_model_of(adapted), rows, length)
        logger.info(f"The kernels were ready in {time.perf_counter() - started:.1f} s.")

    policy_of(language_model_of(adapted)).is_replayed = not obstacle
    # A replayed model gets autocast but no DDP, whose hooks a graph would not run.
    model = accelerator.prepare_model(adapted, evaluation_mode=not obstacle)
    optimizer = accelerator.prepare(make_optimizer(adapted, settings))
    return Prepared(model, optimizer, None if obstacle else Replay(model, rows, length))


def _plan_memory(adapted: nn.Module, settings: TrainSettings, tokens: int) -> str:
    model = language_model_of(adapted)
    if is_optimized(model):
        footprint = Footprint.of(model, tokens, is_all_fused=not unfused_parts(model))
        plan = choose_plan(model, footprint, settings.memory_gib, least=settings.gradient_checkpointing)
        plan.apply(model)
        return plan.describe(footprint)
    if settings.memory_gib is not None:
        raise QtrainError("memory_gib needs a fused model; for this one, use gradient_checkpointing")
    set_checkpointing(model, settings.gradient_checkpointing)
    return f"every layer {'recomputes' if settings.gradient_checkpointing else 'keeps'} its activations"


def set_checkpointing(model: nn.Module, enabled: bool) -> None:
    """transformers' own, and never the reentrant kind, which makes DDP reduce a gradient twice."""
    base = language_model_of(model)
    # transformers renamed these after 5.17.
    prefix = "activation" if hasattr(base, "activation_checkpointing_enable") else "gradient"
    if enabled:
        getattr(base, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
        base.disable_input_require_grads()  # only the reentrant kind needs it, and it costs the first layer a product
    elif any(getattr(module, "gradient_checkpointing", False) for module in base.modules()):
        getattr(base, f"{prefix}_checkpointing_disable")()
