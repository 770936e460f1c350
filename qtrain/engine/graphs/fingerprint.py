"""Tells whether a module would still launch the same kernels on the same tensors.

It compares every attribute of every submodule, so it needs no list of what PEFT and transformers can switch. That is
asked at each replay, so the loops over modules are all C's.
"""

import itertools
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from qtrain.fused.stock import GLOBAL_HOOKS, HOOK_TABLES, stock_class

# Of torch's own attributes, few bear on a forward.
_UNREAD = set(vars(nn.Module())).difference(HOOK_TABLES, ["_modules", "training"])
_UNREAD.add("_gradient_checkpointing_func")  # which TRL sets anew at each step, and a pass never calls
_UNREAD |= {"_viewed", "_original_parameters", "applied_pre_backward_ref_cnt", "ds_grads_remaining"}  # sharding's
# Half of a PEFT model's modules are these. Nothing calls one, so only what it holds counts.
_CONTAINERS: dict[type, str] = {nn.ModuleDict: "_modules", nn.ModuleList: "_modules", nn.ParameterDict: "_keys"}
_traits, _version = attrgetter("requires_grad", "dtype"), attrgetter("_version")


class Fingerprint:
    def __init__(self, root: nn.Module, is_sharded: bool = False) -> None:
        """A sharded module's parameters come and go, so they are left to the caller."""
        self.root, self._modules = root, list(root.modules())
        self._classes: set[Any] = set(map(type, self._modules))
        names = ["_buffers"] if is_sharded else ["_parameters", "_buffers"]
        self._tables = [table for part in self._modules for name in names if (table := vars(part)[name])]
        self._tensors = [x for x in self._entries() if x is not None]
        self._floats = [x for x in self._tensors if x.is_floating_point()]
        self._packed = [x for x in self._tensors if isinstance(x, nn.Parameter) and _is_packed(x)]

        configs = {id(config): config for part in self._modules if (config := vars(part).get("config")) is not None}
        called = [part for part in self._modules if type(part) not in _CONTAINERS]
        self._attributes = [*GLOBAL_HOOKS, *map(vars, [*called, *configs.values()])]
        places = [(table, name) for table in self._attributes for name in table if name not in _UNREAD]
        places += [(vars(part), _CONTAINERS[type(part)]) for part in self._modules if type(part) in _CONTAINERS]
        self._places = tuple(zip(*places, strict=True))
        values = [(name in HOOK_TABLES, table[name]) for table, name in places]
        self._copies = [_SameHooks(value) if is_hooks and value else _copied(value) for is_hooks, value in values]
        self._addresses, self._rest = self._read_addresses(), self._read_rest()

    def matches(self) -> bool:
        return self.has_its_attributes() and self.has_its_tensors()

    def has_its_attributes(self) -> bool:
        return self._copies == list(map(dict.get, *self._places)) and self._rest == self._read_rest()

    def has_its_tensors(self) -> bool:
        return self._addresses == self._read_addresses()

    def _entries(self) -> Any:
        return itertools.chain.from_iterable(map(dict.values, self._tables))

    def _read_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors))

    def _read_rest(self) -> list[list[Any]]:
        return [
            list(map(len, self._attributes)),
            list(map(id, self._entries())),
            list(map(_traits, self._floats)),
            list(map(_version, self._packed)),  # 8-bit matmuls keep scales that come from their values
            list(map(type, self._modules)),
            [(kind.forward, stock_class(kind).forward) for kind in self._classes],
        ]


class _Same:
    """Equal only to one tensor, where that would compare its values."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return other is self._tensor


class _SameHooks:
    """Those that a graph may skip are idle. transformers adds one of them again whenever checkpointing is turned on."""

    def __init__(self, hooks: dict[int, Any]) -> None:
        self._codes = {id(getattr(hook, "__code__", hook)) for hook in hooks.values()}

    def __eq__(self, other: Any) -> bool:
        return self._codes == _SameHooks(other)._codes


def _is_packed(weight: Tensor) -> bool:
    return not (weight.is_floating_point() or weight.is_inference())


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    return _Same(value) if isinstance(value, Tensor) else value
