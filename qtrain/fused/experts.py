"""A layer's routed experts, packed or dense, under any of PEFT's wrappers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from peft.tuners import lora
from torch import Tensor, nn

from qtrain.fused.leaf import Leaf, Scope, is_close, wide_values
from qtrain.fused.lora_modules import why_not_factors
from qtrain.fused.stock import Snapshot, Unknown, described, has_hooks, plain_class
from qtrain.fused.swap import Forward
from qtrain.layers.experts.forward import ExpertsForward, why_not_grouped
from qtrain.layers.experts.packed import factors_of, in_order
from qtrain.layers.experts.share import share_of, wherever_held
from qtrain.layers.experts.stacks import is_experts, projection_names, projection_shape
from qtrain.layers.matmul.choice import are_many
from qtrain.layers.matmul.eight_bit import EightBits
from qtrain.layers.matmul.grouped import Grouped
from qtrain.ops.recompute import as_first_decided, in_tiles, needs_tiles, sparing_result
from qtrain_kernels.experts.glu import Glu
from qtrain_kernels.glu import ACTIVATIONS


@dataclass(frozen=True)
class Experts(Leaf):
    path: str
    count: int
    choices: int  # of each token
    glu: Glu | None  # None where the module's own activation runs
    activation: Snapshot | None  # of its `act_fn`

    @classmethod
    def recognize(cls, path: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self | None:
        if not is_experts(module) or why_not_grouped(module):
            return None
        activation = Snapshot.of(child) if (child := module._modules.get("act_fn")) is not None else None
        glu = _recognize_glu(module) if module.has_gate else None
        sizes = projection_shape(module, "down_proj")[0], in_order(args, kwargs)[1].shape[-1]
        return cls(Snapshot.of(module), path, *sizes, glu, activation)

    @property
    def name(self) -> str:
        return f"experts, {self.glu.activation if self.glu else 'with their own activation'}"

    def has_many_rows(self, tokens: int) -> bool:
        return are_many(tokens * self.choices / self.count)

    def as_found_in(self, module: nn.Module) -> Self:
        return super().as_found_in(wrappers_and_experts(module)[1])

    def why_not(self, module: Any) -> str | None:
        wrappers, experts = wrappers_and_experts(module)
        for part in (*wrappers, experts):
            if plain_class(part) is Unknown:
                return f"experts in {described(part)}"
            if part is not experts and part.merged:
                return "merged adapters"
        adapters = [(each, name, A, each.lora_B[name]) for each in wrappers for name, A in each.lora_A.items()]
        if reason := next(filter(None, itertools.starmap(why_not_factors, adapters)), None):
            return reason
        if any(wrapper.parameter_name not in projection_names(experts) for wrapper in wrappers):
            return "adapters on the experts' biases"
        child = experts._modules.get("act_fn")
        if self.activation and (child is None or has_hooks(child) or self.activation.why_not(child)):
            return "experts with another activation"
        return self.snapshot.why_not(experts) or why_not_grouped(experts)

    def forward(self, scope: Scope, module: Any, stock_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.why_not(module) or len(args) + len(kwargs) != 3:
            return stock_forward(*args, **kwargs)
        wrappers, experts = wrappers_and_experts(module)

        def forward(x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
            adapters = {wrapper.parameter_name: factors_of(wrapper) for wrapper in wrappers}
            return _Fused(experts, adapters, self.glu, scope, self.path)(x, choices, weights)

        def tiled(x: Tensor, *routes: Tensor) -> Tensor:
            return in_tiles(forward, x, list(module.parameters()), *routes) if needs_tiles(x) else forward(x, *routes)

        x, choices, weights = in_order(args, kwargs)
        if share_of(experts):  # where the choices decide how many rows are saved
            choices = _with_first_experts(choices)
        return wherever_held(experts, tiled, x, choices, weights)  # ranks differ in their numbers of tiles


@dataclass
class _Fused(ExpertsForward):
    scope: Scope
    path: str

    def eight_bits(self, projection: str, x: Tensor) -> EightBits | None:
        bits = self.scope.eight_bits(f"{self.path}.{projection}", x)
        return bits and bits._replace(with_few_rows=bool(self.scope.run.routings))  # a trial stands for longer batches

    def chose(self, projection: str, matmul: Grouped) -> None:
        self.scope.state.matmuls[f"{self.path}.{projection}"] = matmul

    def sparing(self, last: Callable[[bool], Tensor]) -> Tensor:
        return sparing_result(last)


def _with_first_experts(choices: Tensor) -> Tensor:
    """Those of a recomputed layer's first run. A token that has the same ones keeps the order that its weights have."""
    if (first := as_first_decided(choices)) is choices:
        return choices
    return choices.where((choices.sort().values == first.sort().values).all(1, keepdim=True), first)


def wrappers_and_experts(module: Any) -> tuple[list[Any], Any]:
    """PEFT's wrappers of Parameters, the outermost first, and the module inside them."""
    wrappers = []
    while isinstance(module, lora.ParamWrapper):
        wrappers.append(module)
        module = module._modules["base_layer"]
    return wrappers, module


def _recognize_glu(experts: Any) -> Glu | None:
    """Its limit and its sharpness, if it has them, are among its settings."""
    x = wide_values(64, 16)
    actual = experts._apply_gate(x.clone())
    numbers = [
        float(value) for value in Snapshot.of(experts).settings.values() if type(value) in (int, float) and value
    ]
    for options in itertools.product((None, *numbers), (1.0, *numbers), (0.0, 1.0), ACTIVATIONS):
        glu = Glu(options[-1], not vars(experts).get("is_concatenated", True), *options[:-1])
        size = (x[:, 1::2] if glu.is_interleaved else x[:, 8:]).abs() + 1  # which would magnify any rounding
        if actual.shape == size.shape and is_close(actual / size, glu(x) / size):
            return glu
    return None
