"""Gives one module a new forward, or one call other functions, leaving classes, files and other models alone.

A swapped module's class becomes a subclass with the same name and signature. Wrapping policies, `generate` and
`Trainer` look at those.

RoPE, the attention interface, the convolution and the delta rule are global names in a module's forward, so that
forward is copied with ours under those names.
"""

import functools
from collections.abc import Callable, Mapping
from inspect import getfullargspec, unwrap
from types import CellType, FunctionType
from typing import Any

from torch import nn

Forward = Callable[..., Any]


class Swapped:
    """A base of each such subclass."""


def swap_forward(module: nn.Module, forward: Forward, **attributes: Any) -> None:
    """`forward(module, stock_forward, *args, **kwargs)` runs from now on, with `stock_forward` bound."""
    if not isinstance(module, Swapped):
        module.__class__ = _subclass(type(module), forward, **attributes)  # type: ignore[arg-type]


@functools.cache
def _subclass(stock: type[nn.Module], forward: Forward, **attributes: Any) -> type[nn.Module]:
    @functools.wraps(stock.forward)
    def swapped(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(self, functools.partial(stock.forward, self), *args, **kwargs)

    return type(stock.__name__, (stock, Swapped), {"forward": swapped, "__module__": stock.__module__, **attributes})


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(signature_of(module.__class__)[0][: len(args)], args, strict=True), **kwargs)


@functools.lru_cache(256)
def signature_of(kind: Any) -> tuple[list[str], bool]:
    """Its forward's positional arguments, and whether it takes any keyword."""
    spec = getfullargspec(unwrap(kind.forward))
    return spec.args[1:], spec.varkw is not None


def globals_named_in(function: Any) -> dict[str, Any]:
    """By the function under any decorators."""
    inner = unwrap(function)
    return {name: inner.__globals__[name] for name in inner.__code__.co_names if name in inner.__globals__}


def with_globals(function: Any, replacements: Mapping[str, Any]) -> Forward:
    """A copy of it, decorators included, that finds these under their names."""
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        names = names | replacements
    else:
        cells = tuple(CellType(with_globals(inner, replacements)) if c.cell_contents is inner else c for c in cells)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
