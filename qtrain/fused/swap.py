"""Gives one module a new forward, leaving its class, its other instances and its parameter names alone.

The module's class becomes a subclass with the same name and signature. Wrapping policies, `generate` and `Trainer`
look at those, and activation checkpointing, which transformers attaches to the class, still applies.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]

STOCK_CLASS = "_qtrain_stock_class"


def swap_forward(module: nn.Module, forward: Forward) -> None:
    """`forward(module, stock_forward, *args, **kwargs)` runs from now on, with `stock_forward` bound."""
    if not is_swapped(module):
        module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]


def is_swapped(module: nn.Module) -> bool:
    return hasattr(type(module), STOCK_CLASS)


def stock_class(module: nn.Module) -> type:
    return getattr(type(module), STOCK_CLASS, type(module))


@functools.cache
def _subclass(stock: type[nn.Module], forward: Forward) -> type[nn.Module]:
    @functools.wraps(stock.forward)
    def swapped(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(self, functools.partial(stock.forward, self), *args, **kwargs)

    members = {"forward": swapped, "__module__": stock.__module__, STOCK_CLASS: stock}
    return type(stock.__name__, (stock,), members)
