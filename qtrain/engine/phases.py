"""Switches a model among training, generation and unloaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from qtrain.attachments import attach, attached
from qtrain.checkpoints.load import resolve_device
from qtrain.distributed.units import is_sharded
from qtrain.engine.engine import Engine
from qtrain.engine.generation import use_graph_in_generate
from qtrain.engine.optimize import Model
from qtrain.engine.placement import Placement, device_of
from qtrain.errors import QtrainError

Choice = str | Mapping[str, str]

_PHASES = ("train", "generate", "unloaded")


@dataclass(frozen=True)
class _Options:
    backend: Choice = "auto"
    prefill: Choice | None = None
    device: torch.device | None = None


@dataclass
class _Phases:
    home: torch.device  # of the phases that name no device
    is_at_home: bool = True
    options: dict[str, _Options] = field(default_factory=dict)


@torch.inference_mode(False)  # or what it moves could never be trained over
def set_phase(
    model: Model,
    phase: str,
    *,
    backend: Choice | None = None,
    prefill: Choice | None = None,
    device: torch.device | str | int | None = None,
) -> Model:
    """Put a model in the phase "train", "generate" or "unloaded". Changes `model` in place and returns it.

    A phase keeps its options until a call gives it others. "unloaded" has none: it moves the model to the host, and a
    forward pass raises until another phase is set.

    Args:
        model: a PEFT model, a transformers model, or any module that holds `QuantLinear` layers.
        phase: "train" also calls `model.train()`, and "generate" `model.eval()`.
        backend: how the quantized layers multiply: "auto", "decode", "fused", "fp8", "stream", "cpu" or "torch".
            Or rules by module name, such as `{"mlp": "stream", "*": "auto"}`.
        prefill: for "generate", the same for calls of more than one token. A new `backend` resets it to that.
        device: where activations and dense weights are. By default, where `load` or `to` put the model.
    """
    if phase not in _PHASES:
        raise QtrainError(f"phase is {phase!r}, but must be 'train', 'generate' or 'unloaded'")
    if prefill is not None and phase != "generate":
        raise QtrainError(f"prefill is for the phase 'generate', not {phase!r}")
    if phase == "unloaded" and (backend, device) != (None, None):
        raise QtrainError("an unloaded model has no backend or device; give those to 'train' or 'generate'")

    # Inside any wrappers, so that a PEFT model and its base are in one phase.
    core = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    state = attached(core, _Phases) or attach(core, _Phases(device_of(core)))
    if state.is_at_home:
        state.home = device_of(core)
    options = _updated(state.options.get(phase, _Options()), backend, prefill, device)
    target = torch.device("cpu") if phase == "unloaded" else options.device or state.home
    placement = Placement.choose(core, options.backend, options.prefill, target)
    if any(map(is_sharded, core.parameters())) and (placement.on_host or target != device_of(core)):
        raise QtrainError("a sharded model cannot be moved or unloaded; its wrapper places the weights")

    state.options[phase], state.is_at_home = options, phase != "unloaded" and options.device is None
    if engine := attached(core, Engine):
        engine.graphs.forget()
        if target != device_of(core):
            engine.release_constants()
    placement.apply(model)
    if isinstance(core, PreTrainedModel):
        use_graph_in_generate(core, phase == "generate")
    _refuse_calls(model, phase == "unloaded")
    return model if phase == "unloaded" else model.train(phase == "train")


def _updated(options: _Options, backend: Choice | None, prefill: Choice | None, device: Any) -> _Options:
    if backend is not None:
        options = replace(options, backend=backend, prefill=None)
    if prefill is not None:
        options = replace(options, prefill=prefill)
    return options if device is None else replace(options, device=resolve_device(device))


def _refuse_calls(model: nn.Module, is_on: bool) -> None:
    """Of every module, since PEFT calls a model's forward without its hooks. It also copies modules with theirs."""
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _refuse]:
            del module._forward_pre_hooks[key]
        if is_on:
            module.register_forward_pre_hook(_refuse)


def _refuse(*_: Any) -> NoReturn:
    raise QtrainError("the model is unloaded; call qtrain.set_phase(model, 'train') or 'generate' first")


_refuse.is_qtrain_hook = True  # type: ignore[attr-defined]
