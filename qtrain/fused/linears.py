"""Linears that share an input, and the gated MLP."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from qtrain.fused.leaf import Call, Leaf, Scope, is_close, modules_at, wide_values
from qtrain.fused.lora_modules import why_not_fused
from qtrain.fused.stock import Snapshot, described, first_unknown, has_hooks, trains_other_tensors
from qtrain.fused.swap import Forward
from qtrain.layers.experts.stacks import is_experts
from qtrain.ops.linear import lora_linear
from qtrain.ops.mlp import ACTIVATIONS, gated_mlp
from qtrain.ops.recompute import in_tiles, needs_tiles

_NARROW = 32  # times fewer outputs than inputs: such a linear is a gate, costs little, and so stays exact


@dataclass(frozen=True)
class Linear(Leaf):
    """The first of a group to be called computes them all. The others take their part if they get the same input."""

    group: tuple[str, ...]
    is_narrow: bool

    @classmethod
    def recognize(cls, linears: Mapping[str, Any], calls: Mapping[nn.Module, Call]) -> dict[str, Self]:
        groups = defaultdict(list)
        for path, linear in linears.items():
            groups[id(calls[linear].args[0]), linear.out_features * _NARROW <= linear.in_features].append(path)
        return {
            path: cls(Snapshot.of(linears[path]), tuple(group), is_narrow)
            for (_, is_narrow), group in groups.items()
            for path in group
        }

    @property
    def name(self) -> str:
        return f"linear, in a group of {len(self.group)}" if len(self.group) > 1 else "linear"

    def why_not(self, module: Any) -> str | None:
        return why_not_fused(module)

    def forward(self, scope: Scope, module: Any, stock_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return stock_forward(*args, **kwargs)
        (x,), (known_input, out) = args, scope.computed.pop(module, (None, None))
        if known_input is x:
            return out
        if why_not_fused(module):
            return stock_forward(x)
        present = [scope.modules[path] for path in self.group if path in scope.modules]
        members = [each for each in present if each is module or not why_not_fused(each)]
        group, tensors = scope.read(self.group[0], members, x, self.is_narrow)
        out, _ = lora_linear(x, group, tensors)
        if len(members) == 1:
            return out
        parts = out.split([form.out_features for form in group.matmul.formats], dim=-1)
        scope.computed.update((member, (x, part)) for member, part in zip(members, parts, strict=True))
        return scope.computed.pop(module)[1]


@dataclass(frozen=True)
class GatedMlp(Leaf):
    """`down(activation(gate(x)) * up(x))`. One linear may be both gate and up."""

    path: str
    linears: tuple[str, ...]  # down is the last
    activation: str
    others: dict[str, Snapshot]  # the rest of what it would call

    @classmethod
    def recognize(cls, path: str, mlp: nn.Module, calls: Mapping[nn.Module, Call]) -> Self | None:
        """Its linears are made to return values of our choice, which real inputs might never reach."""
        called = {name: part for name, part in mlp.named_modules() if name and part in calls}
        linears = {name: part for name, part in called.items() if isinstance(part, nn.Linear)}
        if any(map(is_experts, called.values())) or len(linears) not in (2, 3):
            return None
        if len(calls[mlp].args) != 1 or calls[mlp].kwargs:
            return None
        x = wide_values(*calls[mlp].args[0].shape)
        inputs, outputs = {}, {name: wide_values(*x.shape[:-1], part.out_features) for name, part in linears.items()}

        def replace(name: str, given: Tensor) -> Tensor:
            inputs[name] = given
            return outputs[name].clone()

        with contextlib.ExitStack() as hooks:
            for name, part in linears.items():
                hooks.enter_context(part.register_forward_hook(lambda _, args, __, name=name: replace(name, args[0])))
            result = mlp(x)

        others = {name: Snapshot.of(part) for name, part in called.items() if name not in linears}
        for (*first, down), (activation, function) in itertools.product(
            itertools.permutations(linears), ACTIVATIONS.items()
        ):
            if not (is_close(result, outputs[down]) and all(is_close(inputs[name], x) for name in first)):
                continue
            gate, up = torch.cat([outputs[name] for name in first], dim=-1).chunk(2, dim=-1)
            size = up.abs() + 1  # which would magnify the activation's rounding
            is_alike = gate.shape == up.shape == inputs[down].shape
            if is_alike and is_close(inputs[down] / size, function(gate) * up / size):
                return cls(Snapshot.of(mlp), path, (*first, down), activation, others)
        return None

    @property
    def name(self) -> str:
        return f"gated MLP, {self.activation}"

    def why_not(self, module: Any) -> str | None:
        if reason := self.snapshot.why_not(module):
            return reason
        parts = modules_at(module, (*self.linears, *self.others))
        if len(parts) < len(self.linears) + len(self.others):
            return "MLPs that have lost a module"
        for name, snapshot in self.others.items():
            if has_hooks(parts[name]) or snapshot.why_not(parts[name]):
                return f"MLPs with {described(parts[name])}"
        return next(filter(None, (why_not_fused(parts[name]) for name in self.linears)), None)

    def forward(self, scope: Scope, module: Any, stock_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return stock_forward(*args, **kwargs)
        (x,), is_fused = args, not self.why_not(module)
        forward = partial(self._fused, scope, module) if is_fused else stock_forward
        if needs_tiles(x) and (is_fused or (first_unknown(module) is None and not trains_other_tensors(module))):
            return in_tiles(scope.entered()(forward), x, list(module.parameters()))
        return forward(x)

    def _fused(self, scope: Scope, module: Any, x: Tensor) -> Tensor:
        *first, down = modules_at(module, self.linears).values()
        paths = [f"{self.path}.{name}" for name in self.linears]
        groups = scope.read(paths[0], first, x), scope.read(paths[-1], [down], x)
        return gated_mlp(x, *groups, activation=self.activation)[0]
