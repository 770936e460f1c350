"""Reads linears, with or without PEFT's wrapper, as frozen weights and LoRA factors.

This happens at every call, so that `disable_adapter()`, `set_adapter()` and `train()` take effect as they do in PEFT.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qtrain.fused.stock import described, plain_class
from qtrain.layers.frozen import compute_dtype_of
from qtrain.layers.linear import QuantLinear, stored_weight
from qtrain.layers.matmul.choice import choose_matmul, is_one_token
from qtrain.layers.matmul.eight_bit import EightBits
from qtrain.layers.placed import backend_of
from qtrain.ops.group import LinearGroup
from qtrain.ops.lora import LoraSlice


class Adapter(NamedTuple):
    A: Tensor
    B: Tensor
    scale: float
    dropout: float


def read_group(
    linears: Sequence[nn.Module], x: Tensor, eight_bits: EightBits | None = None
) -> tuple[LinearGroup, list[Any]]:
    """The group and its tensors, for an input with the leading sizes of `x`."""
    bases, dtype, one_token = [base_of(linear) for linear in linears], compute_dtype_of(x), is_one_token(x)
    weights, backends = [stored_weight(base) for base in bases], [backend_of(base, one_token) for base in bases]
    matmul = choose_matmul([weight.format for weight in weights], backends, x, eight_bits)
    slices, factors = _lora_slices(linears)
    stored = [tensor for weight in weights for tensor in weight.tensors]
    return LinearGroup(matmul, stored, slices, dtype, one_token), [_joint_bias(bases, x, dtype), *factors]


def base_of(module: nn.Module) -> nn.Linear:
    return module._modules["base_layer"] if isinstance(module, lora.Linear) else module  # type: ignore[return-value]


def _adapters_of(module: Any) -> list[Adapter]:
    adapters = []
    for name, A, B, dropout in active_adapters(module):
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
        weight: Any = base._parameters.get("weight", vars(base).get("weight"))  # ZeRO-3 would gather an attribute
        if type(weight) not in (nn.Parameter, DTensor):
            return f"weights that are a {type(weight).__name__}"
        if weight.requires_grad:
            return "fully trained layers"
    if base is module:
        return None

    if module.merged:
        return "merged adapters"
    for name, A, B, dropout in active_adapters(module):
        if name in module.lora_variant:
            return "DoRA and other LoRA variants"
        if reason := why_not_factors(module, name, A, B):
            return reason
        for factor in (A, B):
            if plain_class(factor) is not nn.Linear:
                return f"adapters that hold {described(factor)}"
            if factor._parameters.get("bias") is not None:
                return "adapters with lora_bias"
        if plain_class(dropout) not in (nn.Identity, nn.Dropout):
            return f"adapters that hold {described(dropout)}"
    return None


def why_not_factors(module: Any, name: str, A: nn.Module, B: nn.Module) -> str | None:
    if isinstance(module.scaling[name], Tensor) or "weight" not in A._parameters or "weight" not in B._parameters:
        return "adapters whose scale is a tensor, or whose weight is no parameter"
    return None


def active_adapters(module: Any) -> list[tuple[str, Any, Any, Any]]:
    """Each one's name, A, B and dropout. Through `_modules`, since `Module.__getattr__` would take most of the time."""
    if not isinstance(module, lora.Linear) or module.disable_adapters:
        return []
    parts = module._modules
    As, Bs, dropouts = parts["lora_A"]._modules, parts["lora_B"]._modules, parts["lora_dropout"]._modules
    return [(name, As[name], Bs[name], dropouts[name]) for name in module.active_adapters if name in As]


def _lora_slices(linears: Sequence[nn.Module]) -> tuple[list[LoraSlice], list[Tensor]]:
    slices, factors, first_output, first_rank = [], [], 0, 0
    for linear in linears:
        outputs = slice(first_output, first_output + base_of(linear).out_features)
        for adapter in _adapters_of(linear):
            ranks = slice(first_rank, first_rank + len(adapter.A))
            slices.append(LoraSlice(outputs, ranks, adapter.scale, adapter.dropout))
            factors += [adapter.A, adapter.B]
            first_rank = ranks.stop
        first_output = outputs.stop
    return slices, factors


def _joint_bias(bases: Sequence[nn.Linear], like: Tensor, dtype: torch.dtype) -> Tensor | None:
    if all(base.bias is None for base in bases):
        return None
    parts: list[Tensor] = [like.new_zeros(base.out_features) if base.bias is None else base.bias for base in bases]
    return torch.cat(parts).to(dtype)
