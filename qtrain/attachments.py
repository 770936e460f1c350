"""The typed state that qtrain keeps on a module. It is copied with the module, and is no part of its state dict."""

from typing import TypeVar

from torch import nn

State = TypeVar("State")

_ATTRIBUTE = "qtrain_attachments"


def attach(module: nn.Module, state: State) -> State:
    """In place of any other of its type."""
    others = [other for other in vars(module).get(_ATTRIBUTE, ()) if type(other) is not type(state)]
    vars(module)[_ATTRIBUTE] = (state, *others)
    return state


def attached(module: nn.Module, kind: type[State]) -> State | None:
    for state in vars(module).get(_ATTRIBUTE, ()):
        if isinstance(state, kind):
            return state
    return None


def detach_all(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)
