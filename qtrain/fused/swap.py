"""Gives one module a new forward, leaving its class, its other instances and its parameter names alone.

The module's class becomes a subclass with the same name and signature. Wrapping policies, `generate` and `Trainer`
look at those, and activation checkpointing, which transformers attaches to the class, still applies.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]


class Swapped:
    """A base of each such subclass."""


def swap_forward(module: nn.Module, forward: Forward) -> None:
    """`forward(module, stock_forward, *args, **kwargs)` runs from now on, with `stock_forward` bound."""
    if not isinstance(module, Swapped):
        module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]


@functools.cache
def _subclass(stock: type[nn.Module], forward: Forward) -> type[nn.Module]:
    @functools.wraps(stock.forward)
    def swapped(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(self, functools.partial(stock.forward, self), *args, **kwargs)

    return type(stock.__name__, (stock, Swapped), {"forward": swapped, "__module__": stock.__module__})
