"""What fused code needs from a model that FSDP2 or ZeRO-3 may have sharded. None of it needs either to be in use.

A unit is a module whose weights are gathered together, and are whole only while it is being called.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qtrain.model_parts import decoder_layers


def outermost_layers(model: nn.Module) -> list[nn.Module]:
    layers = decoder_layers(model)
    return [layer for name, layer in layers.items() if not name.startswith(tuple(f"{other}." for other in layers))]


def read_by_several_units(model: nn.Module) -> set[Tensor]:
    """Such as Zamba's shared block. Those weights must be the root's, which is gathered for the whole pass."""
    inside = {part for layer in outermost_layers(model) for part in layer.modules()}
    rest = {weight for part in model.modules() if part not in inside for weight in part.parameters(recurse=False)}
    readers = Counter[Tensor](itertools.chain(rest, *(layer.parameters() for layer in outermost_layers(model))))
    return {weight for weight, count in readers.items() if count > 1}


def gather_as_one_unit(module: nn.Module) -> None:
    """Make it a ZeRO-3 leaf: fused code reads its children's weights without running the hooks that fetch them."""
    if not getattr(module, "_z3_leaf", False):
        module._z3_leaf = True  # type: ignore[assignment]
        module.register_forward_pre_hook(_ask_for_input_gradient)


def is_zero3_sharded(module: nn.Module) -> bool:
    return hasattr(module, "ds_id")


def is_sharded(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) or hasattr(parameter, "ds_id")


def _ask_for_input_gradient(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A leaf's gradients are reduced once its input has one. If the input needs none, as above a frozen embedding,
    DeepSpeed reduces them before they have been computed."""
    if is_zero3_sharded(module) and args and torch.is_grad_enabled() and not args[0].requires_grad:
        return args[0].detach().requires_grad_(), *args[1:]
    return None


_ask_for_input_gradient.is_qtrain_hook = True  # type: ignore[attr-defined]


def with_unsharded(module: nn.Module, x: Tensor, work: Callable[[], Any]) -> Any:
    """Return `work()`, which may call `module.forward` and differentiate it. Every rank must call this.

    A wrapper sees only a call on `x` with no gradient, so it gathers the weights and expects no backward pass.
    """
    results, own_forward = [], vars(module).get("forward")

    def forward(x: Tensor) -> Tensor:
        with _overriding(module, "forward", own_forward), torch.enable_grad():
            results.append(work())
        return x

    # transformers' checkpointing would save nothing here, and its reentrant kind refuses `autograd.grad`.
    with _overriding(module, "forward", forward), _overriding(module, "gradient_checkpointing", False), torch.no_grad():
        module(x.detach())
    return results[0]


@contextmanager
def _overriding(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """None uncovers the class's own attribute."""

    def assign(value: object) -> None:
        vars(module).pop(name, None)
        if value is not None:
            vars(module)[name] = value

    before = vars(module).get(name)
    assign(value)
    try:
        yield
    finally:
        assign(before)


def held_bytes(parameter: Tensor) -> int:
    """On this rank, between calls."""
    if isinstance(parameter, DTensor):
        return parameter.to_local().nbytes
    return getattr(parameter, "ds_tensor", parameter).nbytes
