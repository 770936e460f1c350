"""Reads a projection, with or without PEFT's wrapper, as a frozen base and LoRA factors.

This happens at every call, so that `disable_adapter()`, `set_adapter()` and `train()` take effect as they do in PEFT.
"""

from typing import Any, NamedTuple

from peft.tuners import lora
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qtrain.fused.stock import described, plain_class
from qtrain.layers.backends import stands_alone
from qtrain.layers.linear import QuantLinear


class Adapter(NamedTuple):
    A: Tensor
    B: Tensor
    scale: float
    dropout: float


def base_of(module: nn.Module) -> nn.Linear:
    return module._modules["base_layer"] if isinstance(module, lora.Linear) else module  # type: ignore[return-value]


def adapters_of(module: Any) -> list[Adapter]:
    adapters = []
    for name, A, B, dropout in _active_adapters(module):
        rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
        scale = module.scaling[name] / (1 - rate) if rate < 1 else 0.0
        adapters.append(Adapter(A.weight, B.weight, scale, rate))
    return adapters


def why_not_fused(module: Any, may_be_sharded: bool = False) -> str | None:
    """Why only the module's own forward gives its result, if that is so."""
    base = module
    if (kind := plain_class(module, may_be_sharded)) is lora.Linear:
        kind = plain_class(base := base_of(module))
    if kind is not QuantLinear:
        if kind is not nn.Linear:
            return described(base)
        if type(weight := base.weight) not in (nn.Parameter, DTensor):
            return f"weights that are a {type(weight).__name__}"
        if weight.requires_grad:
            return "fully trained layers"
    if base is module:
        return None

    if module.merged:
        return "merged adapters"
    for name, A, B, dropout in _active_adapters(module):
        if name in module.lora_variant:
            return "DoRA and other LoRA variants"
        for factor in (A, B):
            if plain_class(factor) is not nn.Linear:
                return f"adapters that hold {described(factor)}"
            if factor._parameters.get("bias") is not None:
                return "adapters with lora_bias"
        if plain_class(dropout) not in (nn.Identity, nn.Dropout):
            return f"adapters that hold {described(dropout)}"
    return None


def multiplies_alone(module: nn.Module) -> bool:
    """Whether its matmul is its own, and so cannot share a cast of the rows with another's."""
    return isinstance(base := base_of(module), QuantLinear) and stands_alone(base._format, base._backend.name)


def _active_adapters(module: Any) -> list[tuple[str, Any, Any, Any]]:
    """Each one's name, A, B and dropout. Through `_modules`, since `Module.__getattr__` would take most of the time."""
    if not isinstance(module, lora.Linear) or module.disable_adapters:
        return []
    parts = module._modules
    As, Bs, dropouts = parts["lora_A"]._modules, parts["lora_B"]._modules, parts["lora_dropout"]._modules
    return [(name, As[name], Bs[name], dropouts[name]) for name in module.active_adapters if name in As]
