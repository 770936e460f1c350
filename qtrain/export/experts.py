"""Adds adapters to a layer's routed experts: in floats a projection at a time, and in codes an expert at a time."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qtrain.checkpoints.tensors import is_finite
from qtrain.errors import QtrainError
from qtrain.formats.base import Weight
from qtrain.formats.stack import Stack
from qtrain.fused.experts import wrappers_and_experts
from qtrain.layers.experts.linear import Factors
from qtrain.layers.experts.packed import dequantized, factors_of
from qtrain.layers.experts.stacks import is_experts, packed_stacks, projection_names
from qtrain.quantize.recode import round_at_random


class AdaptedExperts(NamedTuple):
    experts: Any
    wrappers: list[Any]  # PEFT's, one for each Parameter that has adapters

    @classmethod
    def of(cls, module: Any) -> Self | None:
        wrappers, experts = wrappers_and_experts(module)
        return cls(experts, wrappers) if is_experts(experts) else None

    @classmethod
    def all_in(cls, model: nn.Module) -> dict[str, Self]:
        """By the paths that the model has without its adapters."""
        found = {path: cls.of(module) for path, module in model.named_modules() if not path.endswith(".base_layer")}
        return {path: experts for path, experts in found.items() if experts}

    @classmethod
    def with_adapters_in(cls, model: nn.Module) -> dict[str, Self]:
        return {path: experts for path, experts in cls.all_in(model).items() if experts.wrappers}

    def factors(self, name: str) -> Factors | None:
        """Of all the active adapters on that Parameter, in float32."""
        own = [each for wrapper in self.wrappers if wrapper.parameter_name == name for each in factors_of(wrapper)]
        if not all(is_finite(A) and is_finite(B) for A, B, _ in own):
            raise QtrainError(f"the factors of {name} hold NaN or infinity; is the adapter damaged?")
        return Factors.joined([Factors(A.float(), B.float(), scale) for A, B, scale in own])

    def merged(self, name: str) -> Tensor:
        """A new tensor in float32, as the stock module's Parameter."""
        is_projection = name in projection_names(self.experts)
        if is_projection and packed_stacks(self.experts, name):
            value = dequantized(self.experts, name, torch.float32)
        else:
            value = getattr(self.experts, name).detach().to(torch.float32, copy=True)
        if factors := self.factors(name):
            stack = value[None] if not is_projection else value.mT if self.experts.is_transposed else value
            stack.baddbmm_(factors.B, factors.A, alpha=factors.scale)
        return value

    def recoded(self, projection: str, random: torch.Generator) -> list[Stack]:
        """Its packed stacks with new codes, which are drawn on the generator's device."""
        stacks = [part.stack for part in packed_stacks(self.experts, projection)]
        if not (factors := self.factors(projection)):
            return stacks
        A, B, scale = factors
        recoded = []
        for stack, rows in zip(stacks, B.split([stack.format.out_features for stack in stacks], dim=1), strict=True):
            changes = (scale * b.to(random.device) @ a.to(random.device) for a, b in zip(A, rows, strict=True))
            recoded.append(Stack.of([_shifted(stack.expert(e), change, random) for e, change in enumerate(changes)]))
        return recoded


def _shifted(weight: Weight, change: Tensor, random: torch.Generator) -> Weight:
    form, tensors = weight.to(change.device)
    grid = form.grid(tensors)
    codes = round_at_random(grid, grid.values(grid.codes) + grid.shift_for(change), random)
    return Weight(form, grid.store(codes)).to("cpu")
