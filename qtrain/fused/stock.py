"""Tells whether calling a module would run its library's code and nothing else. Only then may fused code skip the call.

This is asked at every call, so it reads no tensor's values, and caches what depends only on a class.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules import module as every_module

from qtrain.fused.swap import Swapped
from qtrain.layers.experts.packed import unextended

Hook = Callable[..., Any]
Result = TypeVar("Result")

_LIBRARIES = ("torch", "transformers", "kernels", "peft", "qtrain")  # transformers has `kernels` wrap its attention
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [vars(every_module)[f"_global{name}"] for name in HOOK_TABLES]
# Left by transformers: one is idle unless its own backbone collects outputs, and the other only asks for a gradient.
_IDLE_HOOKS = {
    ("transformers.utils.output_capturing", "output_capturing_hook"),
    ("transformers.modeling_utils", "make_inputs_require_grads"),
}
_NO_SETTINGS = ("training", "gradient_checkpointing", "layer_idx", "name_or_path")
_SHARDING = ("torch.distributed.fsdp.", "deepspeed.")


class Unknown:
    """Stands for the class of a module that runs code from elsewhere."""


class Snapshot(NamedTuple):
    """A module as it was when it was recognised. Its weights may change, but not what it does with them."""

    kind: Any  # its stock class
    settings: dict[str, Any]

    @classmethod
    def of(cls, module: Any) -> Self:
        plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | None)}
        settings = {name: value for name, value in plain.items() if name not in _NO_SETTINGS and name[0] != "_"}
        return cls(unextended(stock_class(module.__class__)), settings)

    def why_not(self, module: nn.Module) -> str | None:
        """Why it is no longer that module. Hooks are the caller's concern."""
        if (kind := library_class(module)) is not self.kind and unextended(kind) is not self.kind:
            return described(module)
        if self.settings.items() <= vars(module).items():
            return None
        changed = next(name for name, value in self.settings.items() if (name, value) not in vars(module).items())
        return f"a {changed} that changed after optimize"


def plain_class(module: nn.Module, may_be_sharded: bool = False) -> type:
    """The class whose forward is all that a call runs, but for sharding's hooks if the caller sees to those."""
    return Unknown if has_hooks(module, may_be_sharded) else library_class(module)


def first_unknown(root: nn.Module, may_be_sharded: bool = False) -> nn.Module | None:
    """Of it and all the modules in it. Through `_modules`, since this is asked at every call."""
    modules: list[Any] = [root]
    for module in modules:
        if plain_class(module, may_be_sharded) is Unknown:
            return module
        modules += [child for child in module._modules.values() if child is not None]
    return None


def trains_other_tensors(root: nn.Module) -> bool:
    """Than its parameters, as where a weight or a scale is computed elsewhere. Tiles and graphs would miss them."""
    values = [
        x for part in root.modules() for name, x in vars(part).items() if name == "_buffers" or not name.startswith("_")
    ]
    values += [x for table in values if isinstance(table, dict) for x in table.values()]
    return any(isinstance(x, Tensor) and x.requires_grad for x in values)


def library_class(module: nn.Module) -> type:
    """Its stock class, unless its forward was written outside the libraries."""
    swapped: Any = type(module)
    stock = stock_class(swapped)
    return stock if is_library_code(stock, stock.forward, swapped.forward) else Unknown


@functools.lru_cache(1024)
def is_library_code(*definitions: Any) -> bool:
    """Of classes and functions. A wrapper takes the name of what it wraps, but its globals tell its home."""
    for definition in definitions:
        while definition is not None:
            home = definition.__globals__.get("__name__") if hasattr(definition, "__globals__") else None
            if (home or getattr(definition, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
                return False
            definition = getattr(definition, "__wrapped__", None)
    return True


def has_hooks(module: nn.Module, may_be_sharded: bool = False) -> bool:
    """Its own, or every module's. A forward that was set on the instance counts as one."""
    return "forward" in module.__dict__ or has_registered_hooks(module, may_be_sharded)


def has_registered_hooks(module: nn.Module, may_be_sharded: bool = False) -> bool:
    if any(GLOBAL_HOOKS):
        return True
    if not (module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks):
        return False
    return not all(_is_harmless(hook, may_be_sharded) for name in HOOK_TABLES for hook in vars(module)[name].values())


def has_hooks_on_keywords(module: nn.Module) -> bool:
    """Whether anything but sharding would see the keyword arguments of a call."""
    if not (module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs):
        return "forward" in module.__dict__
    hooks = [module._forward_pre_hooks.get(key) for key in module._forward_pre_hooks_with_kwargs]
    hooks += [module._forward_hooks.get(key) for key in module._forward_hooks_with_kwargs]
    return "forward" in module.__dict__ or not all(_is_harmless(hook, may_be_sharded=True) for hook in hooks)


def described(module: nn.Module) -> str:
    """For a message about a module that is not plain."""
    name = type(module).__name__
    if has_hooks(module):
        return f"{name} with hooks or a forward of its own"
    return f"{name} with a forward from elsewhere" if library_class(module) is Unknown else name


@contextlib.contextmanager
def only_sharding_hooks(module: nn.Module) -> Iterator[None]:
    """For a call that is made only to gather the module's weights, and whose values would mislead other hooks."""
    tables = {name: vars(module)[name] for name in HOOK_TABLES}
    for name, table in tables.items():
        vars(module)[name] = OrderedDict(item for item in table.items() if _is_harmless(item[1], may_be_sharded=True))
    try:
        yield
    finally:
        vars(module).update(tables)


def unseen_by_users_hooks(root: nn.Module, work: Callable[[], Result]) -> Result:
    """For passes that are not the user's. An idle hook stands in for each, so the same code runs unfused.

    Nothing tells a hook that only watches from one that computes a weight, but that the work fails without the latter.
    """
    tables = [*GLOBAL_HOOKS, *(vars(part)[name] for part in root.modules() for name in HOOK_TABLES)]
    if muted := [(table, key, hook) for table in tables for key, hook in table.items() if _is_the_users(hook)]:
        with contextlib.ExitStack() as unmuting, contextlib.suppress(Exception):
            for table, key, hook in muted:
                table[key] = lambda *_: None
                unmuting.callback(table.__setitem__, key, hook)
            return work()
    return work()


def _is_the_users(hook: Hook) -> bool:
    """A library's may cast a result, or pass arguments on."""
    function = hook.func if isinstance(hook, functools.partial) else getattr(hook, "hook", hook)
    home = (getattr(function, "__module__", None) or "").partition(".")[0]
    return home not in (*_LIBRARIES, "accelerate", "trl") and not _is_harmless(hook, may_be_sharded=True)


def _is_harmless(hook: Hook | None, may_be_sharded: bool) -> bool:
    if getattr(hook, "is_qtrain_hook", False):
        return True
    home = getattr(hook, "__module__", None) or ""
    return (home, getattr(hook, "__name__", None)) in _IDLE_HOOKS or (may_be_sharded and home.startswith(_SHARDING))


@functools.lru_cache(1024)  # bounded, since each parametrized module has a class of its own
def stock_class(cls: Any) -> Any:
    """What it was before qtrain or FSDP2 swapped it."""
    if FSDPModule in cls.__bases__:
        cls = cls.__bases__[-1]
    return cls.__bases__[0] if Swapped in cls.__bases__ else cls
