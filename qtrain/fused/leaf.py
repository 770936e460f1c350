"""A leaf is a module that runs on fused operations, under transformers' own forward of the layer around it.

To add one, subclass `Leaf` and have `engine/recognition.py` try it.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qtrain.fused.lora_modules import read_group
from qtrain.fused.mix import EXACT, QUANT_DTYPES, Mix
from qtrain.fused.stock import Snapshot
from qtrain.fused.swap import Forward, swap_forward
from qtrain.layers.frozen import compute_dtype_of
from qtrain.layers.matmul.eight_bit import EightBits
from qtrain.ops.mlp import Linears

if TYPE_CHECKING:
    from qtrain.fused.model_pass import Pass
    from qtrain.fused.state import LayerState

CHECKPOINTS = "gradient_checkpointing"  # transformers' flag on a layer
# The names under which runs' states store them.
_LLAMA_GROUPS = {
    "self_attn.q_proj": "qkv",
    "self_attn.o_proj": "o",
    "mlp.gate_proj": "gate_up",
    "mlp.down_proj": "down",
}

_scope: "ContextVar[Scope | None]" = ContextVar("scope", default=None)


class Call(NamedTuple):
    """Of a module or a function, as the stock model made it."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@dataclass(frozen=True)
class Leaf(ABC):
    """What a module was found to compute. It holds no module, and serves every layer of its kind."""

    snapshot: Snapshot

    @property
    @abstractmethod
    def name(self) -> str:
        """For people to read."""

    def why_not(self, module: Any) -> str | None:
        """Why only the module's own forward gives its result now, if that is so."""
        return self.snapshot.why_not(module)

    def as_found_in(self, module: nn.Module) -> Self:
        """The same for a module that has other settings."""
        return replace(self, snapshot=Snapshot.of(module))

    @abstractmethod
    def forward(self, scope: "Scope", module: Any, stock_forward: Forward, /, *args: Any, **kwargs: Any) -> Any: ...


@dataclass
class Scope:
    """One call of a layer, or of what lies around the layers. Outside one, every module runs its stock forward."""

    run: "Pass"
    state: "LayerState"
    modules: dict[str, Any]  # by path
    leaves: dict[nn.Module, Leaf]
    mix: Mix = EXACT
    computed: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)  # with their group: input, output

    @classmethod
    def of(cls, run: "Pass", state: "LayerState", root: nn.Module, mix: Mix = EXACT) -> "Scope":
        modules = modules_at(root, state.leaves)
        return cls(run, state, modules, {modules[path]: state.leaves[path] for path in modules}, mix)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        for module in self.leaves:  # only now, since PEFT may wrap a linear at any time
            swap_forward(module, leaf_forward)
        token = _scope.set(self)
        try:
            yield
        finally:
            _scope.reset(token)

    def read(self, path: str, linears: Sequence[nn.Module], x: Tensor, is_exact: bool = False) -> Linears:
        """`path` is that of the group's first linear, however the layer runs: outliers and mixes go by it."""
        name = _LLAMA_GROUPS.get(path, path) if self.state.is_llama else path
        group, tensors = read_group(linears, x, None if is_exact else self.eight_bits(name, x))
        self.state.matmuls[name] = group.matmul
        return group, tensors

    def eight_bits(self, group: str, x: Tensor) -> EightBits | None:
        if not (quant_dtype := QUANT_DTYPES[self.mix.mode]):
            return None
        rounds_forward = (self.state.index, group) not in self.mix.exact_forwards
        return EightBits(quant_dtype, compute_dtype_of(x), self.state.outliers[group], rounds_forward)


def current_scope() -> Scope | None:
    return _scope.get()


def modules_at(root: nn.Module, paths: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    """Those that are there. Through `_modules`, since `get_submodule` would take most of a check's time."""
    found = {}
    for path in paths:
        module: Any = root
        for name in path.split("."):
            if (module := module._modules.get(name)) is None:
                break
        else:
            found[path] = module
    return found


def swap_in(module: nn.Module, forward: Forward) -> None:
    """For a module that transformers can checkpoint. In a pass it does not, since our recomputation does."""
    swap_forward(module, forward, **{CHECKPOINTS: _HIDDEN_IN_A_PASS})


def _is_checkpointed_by_transformers(module: nn.Module) -> bool:
    return bool(vars(module).get(CHECKPOINTS)) and (not (scope := _scope.get()) or scope.run.has_cache)


_HIDDEN_IN_A_PASS = property(
    _is_checkpointed_by_transformers, lambda module, on: vars(module).update({CHECKPOINTS: on})
)


def leaf_forward(module: nn.Module, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    if (scope := _scope.get()) and (leaf := scope.leaves.get(module)):
        return leaf.forward(scope, module, stock_forward, *args, **kwargs)
    return stock_forward(*args, **kwargs)


def hidden_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def with_hidden(hidden: Tensor, like: Any) -> Any:
    """An output that has the form of another."""
    return type(like)([hidden, *like[1:]]) if isinstance(like, tuple | list) else hidden


def in_own_memory(x: Tensor) -> Tensor:
    """For a part of a group's output that will be saved, and would keep all the rest."""
    return x.contiguous() if x.requires_grad and x.untyped_storage().nbytes() >= 1.5 * x.nbytes else x


def is_close(actual: Any, expected: Tensor) -> bool:
    """Value by value, to float32's rounding. That tells GELU from its approximation by tanh."""
    is_alike = torch.is_tensor(actual) and actual.shape == expected.shape
    return is_alike and torch.allclose(actual.to(expected.dtype), expected, rtol=2e-5, atol=2e-5)


def wide_values(*shape: int) -> Tensor:
    """From 0.01 to 1,000, so that a clamp or a cap shows."""
    return torch.randn(shape) * 10 ** torch.empty(shape).uniform_(-2, 3)
