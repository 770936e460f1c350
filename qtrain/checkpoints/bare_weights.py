"""Finds the linear layers whose weight the model uses itself, where it would pass an adapter by and cannot be packed.

They are found in the code of the module that holds them. A trial pass would miss those that depend on the mode, the
device or the kernels that are installed, and a base must be the same model on every machine.
"""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from qtrain.errors import QtrainError

_METADATA = {"dtype", "device", "shape", "size", "ndim", "numel", "requires_grad", "is_cuda"}


class _Uses(NamedTuple):
    """Names of a module's children."""

    needed: set[str]  # it computes with the weight, as Gemma 3n's `altup` and Mamba's `dt_proj` do
    offered: set[str]  # it calls the child, unless a fused kernel takes the weight, as with Mamba's `out_proj`


def needed_dense(model: nn.Module) -> set[str]:
    """The paths of the layers that can be neither quantized nor adapted."""
    linears = {path: type(module) for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    needed = {prefix + name for prefix, _, uses in _uses_in(model) for name in uses.needed}
    return needed | {path for path, kind in linears.items() if _reshapes_its_weight(kind)}  # type: ignore[arg-type]


def offered_to_kernels(model: nn.Module) -> set[str]:
    """The paths of the layers that only `bypass_fused_kernels` makes sure of calling."""
    return {prefix + name for prefix, _, uses in _uses_in(model) for name in uses.offered}


def bypass_fused_kernels(model: nn.Module) -> None:
    """Mamba's mixers take theirs only in training, and have no dropout. So they stay in evaluation mode, unlike their
    children, and run the unfused kernels."""
    for _, module, uses in _uses_in(model):
        if uses.offered:
            vars(module).update(train=types.MethodType(_train_children, module), training=False)


def _train_children(module: nn.Module, mode: bool = True) -> nn.Module:
    for child in module.children():
        child.train(mode)
    return module


def _uses_in(model: nn.Module) -> Iterator[tuple[str, nn.Module, _Uses]]:
    for path, module in model.named_modules():
        linears = {name for name, child in module.named_children() if isinstance(child, nn.Linear)}
        if linears and not isinstance(module, PreTrainedModel):  # whose methods tie and resize the head
            uses = _uses_by(type(module))  # type: ignore[arg-type]
            yield f"{path}.".lstrip("."), module, _Uses(uses.needed & linears, uses.offered & linears)


@functools.cache
def _uses_by(kind: type) -> _Uses:
    methods = list(_methods_of(kind))
    if not any("weight" in method.__code__.co_names for method in methods):
        return _Uses(set(), set())
    nodes = [node for method in methods for node in ast.walk(_tree_of(method))]
    called = {_child_in(node.func) for node in nodes if isinstance(node, ast.Call)}
    uses = _Uses(set(), set())
    for user in nodes:
        for node in ast.iter_child_nodes(user):
            if not (isinstance(node, ast.Attribute) and node.attr == "weight" and (name := _child_in(node.value))):
                continue
            match user:
                case ast.Attribute(attr=attribute) if attribute in _METADATA:
                    pass
                case ast.Call(func=ast.Name(id="isinstance")):
                    pass
                case ast.Subscript() if name in called:  # BLOOM's `slow_but_exact`, which published configs leave off
                    pass
                case ast.Call() | ast.keyword() if name in called:
                    uses.offered.add(name)
                case _:
                    uses.needed.add(name)
    return uses


@functools.cache
def _reshapes_its_weight(kind: type) -> bool:
    """Such a subclass is no plain matmul. DeepSeek-V4's `o_a_proj` is one for each group of heads."""
    methods = [method for method in _methods_of(kind) if "weight" in method.__code__.co_names]
    reads = [node for method in methods for node in ast.walk(_tree_of(method)) if isinstance(node, ast.Attribute)]
    return any(node.attr in ("view", "reshape") and _child_in(node.value) == "weight" for node in reads)


def _methods_of(kind: type) -> Iterator[types.FunctionType]:
    """Less torch's own, and those that set the weights up."""
    for base in kind.__mro__:
        for name, member in {} if base.__module__.startswith("torch.") else vars(base).items():
            if inspect.isfunction(member) and not {"init", "reset"} & set(name.split("_")):
                yield inspect.unwrap(member)


def _tree_of(method: types.FunctionType) -> ast.AST:
    try:
        source = inspect.getsource(method)
    except OSError as error:
        raise QtrainError(f"{method.__qualname__} uses a weight, and its source is needed to tell how") from error
    # Under a statement and not dedented, since a string inside it may start further left than it does.
    return ast.parse("if True:\n" + textwrap.indent(source, " "))


def _child_in(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return None
