"""An attention module keeps its own forward, in which the attention function and RoPE are ours for that call."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from inspect import unwrap
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.fused import arguments
from qtrain.fused.leaf import Call, Leaf, Scope, in_own_memory, is_close
from qtrain.fused.stock import Snapshot, is_library_code
from qtrain.fused.swap import Forward, globals_named_in, with_globals
from qtrain.layers.frozen import compute_dtype_of
from qtrain.ops.rope import RopeLayout, rotate

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


class Rope(NamedTuple):
    """A function of q and k, or one of them, then cos and sin."""

    rotated: int  # how many tensors
    others: tuple[tuple[Any, ...], dict[str, Any]]  # the arguments after those
    layout: RopeLayout
    heads_axis: int
    table_width: int

    @classmethod
    def recognize(cls, function: Callable[..., Any], call: Call) -> Self | None:
        tensors = [torch.randn(x.shape) for x in itertools.takewhile(torch.is_tensor, call.args)]
        others = call.args[len(tensors) :], call.kwargs
        if [x.ndim for x in tensors] not in ([4, 3, 3], [4, 4, 3, 3]):
            return None
        *xs, cos, sin = tensors
        if cos.shape != sin.shape or any(map(torch.is_tensor, (*others[0], *others[1].values()))):
            return None
        expected = function(*tensors, *others[0], **others[1])
        expected = expected if isinstance(expected, tuple) else (expected,)

        pairings: Any = ("halves", "adjacent")
        width = cos.shape[-1]
        tables = [(width // 2, table) for table in (*pairings, "shared")] + [(width, "shared")]
        for (pairs, table), reads, writes, axis in itertools.product(tables, pairings, pairings, (1, 2)):
            with contextlib.suppress(QtrainError):  # it does not fit the shapes
                actual = rotate(xs, cos, sin, layout := RopeLayout(pairs, reads, writes, table), axis)
                if len(actual) == len(expected) and all(map(is_close, expected, actual)):
                    return cls(len(xs), others, layout, axis, width)
        return None

    def run(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        xs, tables = args[: self.rotated], args[self.rotated : self.rotated + 2]
        is_known = (args[self.rotated + 2 :], kwargs) == self.others and tables[0].shape[2:] == (self.table_width,)
        if not is_known or any(table.requires_grad for table in tables):
            return stock(*args, **kwargs)
        outs = rotate(xs, tables[0], tables[1], self.layout, self.heads_axis)
        return outs if self.rotated > 1 else outs[0]


@dataclass(frozen=True)
class Attention(Leaf):
    ropes: dict[str, Rope]  # by the function's name
    has_dropout: bool
    has_window: bool
    heads: int
    value_size: int

    @classmethod
    def recognize(cls, module: nn.Module, call: Call, original: nn.Module) -> Self | None:
        """`original` has the real windows, which its stand-in's are smaller than."""
        if _INTERFACE not in (named := globals_named_in(forward := type(module).forward)):
            return None
        ropes, traits = {}, []

        def watched(name: str, *args: Any, **kwargs: Any) -> Any:
            output = named[name](*args, **kwargs)
            if rope := Rope.recognize(named[name], Call(args, kwargs, output)):
                ropes[name] = rope
            return output

        def attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **kwargs: Any) -> Any:
            traits.append((bool(kwargs.get("dropout")), bool(kwargs.get("sliding_window")), q.shape[1], v.shape[3]))
            return q.new_zeros(*q.transpose(1, 2).shape[:3], v.shape[3]), None

        functions = [name for name, value in named.items() if callable(value) and not isinstance(value, type)]
        spies = {name: partial(watched, name) for name in functions} | {_INTERFACE: _Only(attention)}
        with_globals(forward, spies)(module, *call.args, **call.kwargs)
        return cls(Snapshot.of(original), ropes, *traits[0]) if traits else None

    @property
    def name(self) -> str:
        return "attention, with RoPE" if self.ropes else "attention"

    def why_not(self, module: Any) -> str | None:
        if reason := self.snapshot.why_not(module):
            return reason
        named = _globals_of(self.snapshot.kind.forward)
        return next((f"a patched {name}" for name in self.ropes if not is_library_code(named[name])), None)

    def forward(self, scope: Scope, module: Any, stock_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not scope.run.takes_attention and self.why_not(module):  # or the pass has asked already
            return stock_forward(*args, **kwargs)
        named = globals_named_in(forward := self.snapshot.kind.forward)
        ours: dict[str, Any] = {name: partial(rope.run, named[name]) for name, rope in self.ropes.items()}
        if scope.run.takes_attention:
            ours[_INTERFACE] = _Only(partial(_attention, scope.run.attend))
        return with_globals(forward, ours)(module, *args, **kwargs)


@lru_cache(256)
def _globals_of(forward: Forward) -> dict[str, Any]:
    return unwrap(forward).__globals__


class _Only:
    """An `AttentionInterface` that has one function under every name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def get_interface(self, *_: Any, **__: Any) -> Callable[..., Any]:
        return self._function

    __getitem__ = get = get_interface


def _attention(
    attend: Callable[..., Tensor],
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """With the arguments of transformers' flash attention, which gets no mask either."""
    for name, value in {"mask of its own": attention_mask, **others}.items():
        if torch.is_tensor(value) and name not in arguments.KNOWN:  # a small batch might not show what it does
            raise QtrainError(f"{type(module).__name__} gives attention a {name}")
    if q.shape[2] != k.shape[2]:
        raise QtrainError(f"{type(module).__name__} has {q.shape[2]} queries for {k.shape[2]} keys")
    dtype = compute_dtype_of(v)
    q, k, v = (x.transpose(1, 2).to(dtype) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(q, k, in_own_memory(v), scale=scale, window=sliding_window, softcap=softcap, sinks=s_aux), None
