"""Decides how a run's passes use memory and whether they are replayed, and hands the model to its wrapper."""

import logging
import time
from functools import partial

import torch
from torch import nn

from qtrain.distributed.units import with_unsharded
from qtrain.engine.engine import Engine, engine_of
from qtrain.engine.phases import set_phase
from qtrain.engine.placement import keeps_any_on_host
from qtrain.engine.warmup import warm_up
from qtrain.errors import QtrainError
from qtrain.model_parts import language_model_of
from qtrain.settings import TrainSettings
from qtrain.training.step import make_optimizer
from qtrain.training.strategies.base import Strategy
from qtrain_kernels.runtime import gpu_info, uses_triton
from qtrain_kernels.sizes import ceil_div

logger = logging.getLogger(__name__)


def prepare(
    strategy: Strategy,
    adapted: nn.Module,
    settings: TrainSettings,
    rows: int,
    length: int,
    longest: int,
    taken: int = 0,
) -> None:
    """For batches of at most `rows` by `length` tokens, and examples of at most `longest`. Something else on the
    device, such as a teacher, needs `taken` bytes."""
    accelerator, engine = strategy.accelerator, engine_of(adapted)
    length = ceil_div(length, settings.sequence_parallel)
    gathered = _place(strategy, adapted, settings.backend) + taken
    if engine:
        engine.set_compute(engine.compute)  # only now can that ask the GPU what it has
    wrap = partial(strategy.wrap, adapted, partial(make_optimizer, settings, adapted))
    if strategy.has_hooks:  # which gather the layers that planning measures
        wrap()
    unsharded = partial(with_unsharded, adapted, torch.empty(0, device=accelerator.device))
    with accelerator.autocast():
        plan, is_lean = unsharded(partial(_plan_memory, adapted, settings, rows, length, longest, gathered))
    reason = _set_graphs(engine, settings, is_lean)
    logger.info(f"Plan: {plan}. CUDA graphs are {f'off: {reason}' if reason else 'on'}.")
    if accelerator.device.type == "cuda" and gpu_info(accelerator.device).capability < (8, 0):
        logger.info("The kernels for attention need NVIDIA's Ampere or later, so PyTorch code takes their place.")

    if not strategy.has_hooks:
        wrap()
    if engine and uses_triton(accelerator.device):
        started = time.perf_counter()
        with accelerator.autocast():
            unsharded(partial(warm_up, engine, rows, length))
        logger.info(f"The kernels were ready in {time.perf_counter() - started:.1f} s.")


def _place(strategy: Strategy, adapted: nn.Module, backend: str) -> int:
    """Return the most bytes that gathering weights will add."""
    if strategy.has_hooks and keeps_any_on_host(backend=backend):
        raise QtrainError(f"backend is {backend}, but {strategy.name} keeps the weights on the devices; use DDP")
    gathered = strategy.place(adapted)
    set_phase(adapted, "train", backend=backend, device=strategy.accelerator.device)
    return gathered


def _set_graphs(engine: Engine | None, settings: TrainSettings, is_lean: bool) -> str | None:
    """Return why there will be none, if that is so."""
    if not engine:
        return "the model is not fused"
    engine.set_graphs(settings.cuda_graphs and not is_lean, settings.memory_gib)
    return "memory is too short" if is_lean else engine.graphs.why_not(engine)


def _plan_memory(
    adapted: nn.Module, settings: TrainSettings, rows: int, length: int, longest: int, gathered: int
) -> tuple[str, bool]:
    """Return the plan in words, and whether it is a lean one."""
    if engine := engine_of(adapted):
        plan, estimate = engine.plan_memory(
            rows, length, longest, gathered, settings.memory_gib, settings.gradient_checkpointing
        )
        return plan.describe(engine.model, estimate), plan.is_lean
    if settings.memory_gib is not None:
        raise QtrainError("memory_gib needs a fused model; for this one, use gradient_checkpointing")
    set_checkpointing(adapted, settings.gradient_checkpointing)
    return f"every layer {'recomputes' if settings.gradient_checkpointing else 'keeps'} its activations", False


def set_checkpointing(model: nn.Module, enabled: bool) -> None:
    """transformers' own, and never the reentrant kind, which makes DDP reduce a gradient twice."""
    base = language_model_of(model)
    # transformers renamed these after 5.17.
    prefix = "activation" if hasattr(base, "activation_checkpointing_enable") else "gradient"
    if enabled:
        getattr(base, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
        base.disable_input_require_grads()  # only the reentrant kind needs it, and it costs the first layer a matmul
    elif any(getattr(module, "gradient_checkpointing", False) for module in base.modules()):
        getattr(base, f"{prefix}_checkpointing_disable")()
