"""Where an experts module holds its weights. Each projection is its own dense Parameter, or else packed stacks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qtrain.formats.base import Dense, Weight
from qtrain.formats.stack import DenseTransposed, Stack, decode_stacks
from qtrain.layers.guards import FrozenParameter
from qtrain.layers.placed import Placed

# The children that may hold a projection. They have other names, or PEFT would take them for linear layers.
CHILDREN = {
    "gate_up_proj": (("gate_up_stack",), ("gate_stack", "up_stack")),
    "up_proj": (("up_stack",),),
    "down_proj": (("down_stack",),),
}


class QuantStack(Placed):
    """One matrix for each expert. It is read, and never called."""

    def __init__(self, stack: Stack, compute_dtype: torch.dtype) -> None:
        super().__init__(Weight(*stack), compute_dtype)

    @property
    def stack(self) -> Stack:
        return Stack(self.format, self._tensors())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """`[experts, out, in]`."""
        return decode_stacks([self.stack.to(self._device)], dtype or self.compute_dtype).contiguous()

    def extra_repr(self) -> str:
        return str(self.format)


class Outline(FrozenParameter):
    """What stays of a packed projection's Parameter, for `target_parameters` to name: a byte for each expert."""


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' experts interface."""
    return "has_gate" in vars(module) and "down_proj" in module._parameters


def holds_experts(module: nn.Module) -> bool:
    """Whether it is experts, perhaps in PEFT's wrappers."""
    return holds_experts(inner) if (inner := module._modules.get("base_layer")) is not None else is_experts(module)


def has_output_norm(experts: Any) -> bool:
    """It comes before the routing weight, which the grouped matmuls apply earlier. So such experts cannot be packed."""
    return bool(vars(experts).get("has_post_expert_norm"))


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def packed_stacks(experts: Any, projection: str) -> Sequence[QuantStack]:
    """Side by side along the outputs. There are none if it is dense."""
    names = next((names for names in CHILDREN[projection] if names[0] in experts._modules), ())
    return [experts._modules[name] for name in names]


def stacks_of(experts: Any, projection: str) -> list[Stack]:
    """As they are held at this moment. Do not keep them: sharding swaps tensors."""
    if packed := packed_stacks(experts, projection):
        return [part.stack for part in packed]
    _, outputs, inputs = projection_shape(experts, projection)
    return [
        Stack((DenseTransposed if experts.is_transposed else Dense)(outputs, inputs), [getattr(experts, projection)])
    ]


def projection_shape(experts: Any, projection: str) -> tuple[int, int, int]:
    """`[experts, out, in]`, however it is held."""
    if packed := packed_stacks(experts, projection):
        count, first = _shape_of(packed[0].first_tensor)[0], packed[0].format
        return count, sum(part.format.out_features for part in packed), first.in_features
    count, rows, columns = _shape_of(getattr(experts, projection))
    return (count, columns, rows) if experts.is_transposed else (count, rows, columns)


def _shape_of(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)
