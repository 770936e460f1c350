"""Reads a projection, with or without PEFT's wrapper, as a frozen base and LoRA factors.

This happens at every call, so that `disable_adapter()`, `set_adapter()` and `train()` take effect as they do in PEFT.
"""

from collections.abc import Collection
from typing import NamedTuple

from peft.tuners import lora
from torch import Tensor, nn

from qtrain.fused.swap import stock_class
from qtrain.layers.backends import stands_alone
from qtrain.layers.linear import QuantLinear

# transformers leaves idle ones behind once it has been asked for attention maps. Ours change no result.
_HARMLESS_HOOKS = ("transformers.utils.output_capturing", "qtrain.distributed.units", "qtrain.fused.phases")


class Adapter(NamedTuple):
    A: Tensor
    B: Tensor
    scale: float
    dropout: float


def base_of(module: nn.Module) -> nn.Linear:
    return module.base_layer if stock_class(module) is lora.Linear else module  # type: ignore[return-value]


def adapters_of(module: nn.Module) -> list[Adapter]:
    adapters = []
    for name in _active_adapters(module):
        assert isinstance(module, lora.Linear)
        dropout = module.lora_dropout[name]
        rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
        scale = module.scaling[name] / (1 - rate) if rate < 1 else 0.0
        adapters.append(Adapter(module.lora_A[name].weight, module.lora_B[name].weight, scale, rate))
    return adapters


def obstacle_to_fusing(module: nn.Module, check_hooks: bool = True) -> str | None:
    """Why only the module's own forward gives its result, if that is so."""
    base = base_of(module)
    if stock_class(base) not in (nn.Linear, QuantLinear):
        return f"{type(module).__name__} layers"
    if not isinstance(base, QuantLinear) and base.weight.requires_grad:
        return "fully trained layers"
    if check_hooks and (has_hooks(module) or has_hooks(base)):  # PEFT's batches of mixed adapters arrive this way too
        return "layers with hooks"
    if isinstance(module, lora.Linear):
        if module.merged:
            return "merged adapters"
        for name in _active_adapters(module):
            if name in module.lora_variant:
                return "DoRA and other LoRA variants"
            if module.lora_bias[name]:
                return "adapters with lora_bias"
    return None


def multiplies_alone(module: nn.Module) -> bool:
    """Whether its product is its own, and so cannot share a cast of the rows with another's."""
    return isinstance(base := base_of(module), QuantLinear) and stands_alone(base._format, base._backend.name)


def has_hooks(module: nn.Module, but: Collection[str] = ()) -> bool:
    """Leaving out those that are defined in the modules `but`."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    owners = {getattr(hook, "__module__", None) for kind in hooks for hook in kind.values()}
    return bool(owners.difference(_HARMLESS_HOOKS, but)) or "forward" in vars(module)


def _active_adapters(module: nn.Module) -> list[str]:
    if not isinstance(module, lora.Linear) or module.disable_adapters:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]
