"""Chooses between an operation's reference and its Triton kernel, and launches kernels."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

import torch

try:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ModuleNotFoundError:  # Triton has no macOS or Windows wheels; the kernels are then never called.
    triton = tl = None

__all__ = ["tl"]  # re-exported, so that only this file needs Triton to be importable

# Annotations for kernel arguments. Triton's compiler evaluates them, and accepts only its own types.
if TYPE_CHECKING or tl is None:
    Pointer: TypeAlias = Any
    Block: TypeAlias = Any
    Index: TypeAlias = Any
else:
    Pointer = Block = Index = tl.tensor

Operation = TypeVar("Operation", bound=Callable[..., Any])

TRITON_DEVICES = ("cuda",)

_compiling: ContextVar[list[Any] | None] = ContextVar("compiling", default=None)
_references_only = ContextVar("references_only", default=False)


def jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function) if triton else function


def constant(value: object) -> Any:
    """A global that kernels may read."""
    return tl.constexpr(value) if tl else value


IS_INTERPRETED = constant(bool(triton and triton.knobs.runtime.interpret))


def triton_version() -> tuple[int, ...]:
    return tuple(map(int, triton.__version__.split(".")[:2])) if triton else ()


def uses_triton(device: torch.device) -> bool:
    if device.type not in TRITON_DEVICES or _references_only.get():
        return False
    if triton is None:
        warnings.warn("Triton is not installed, so qtrain runs its slower PyTorch code on the GPU.", stacklevel=1)
    return triton is not None


@contextlib.contextmanager
def references_only() -> Iterator[None]:
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


def dispatch(reference: Callable[..., Any]) -> Callable[[Operation], Operation]:
    """Marks a launcher. Where its first argument's device runs no Triton, `reference` is called in its place."""

    def join(launcher: Operation) -> Operation:
        @functools.wraps(launcher)
        def operation(first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return (launcher if uses_triton(first.device) else reference)(first, *args, **kwargs)

        return cast(Operation, operation)

    return join


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, /, *args: Any, **options: Any) -> None:
    """Run `kernel` on the GPU that holds its first argument. Triton itself would take the current one."""
    if 0 in grid:
        return
    options.setdefault("enable_fp_fusion", True)  # the kernels count on fused multiply-adds, which 3.10 makes opt-in
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        if (binaries := _compiling.get()) is None:
            kernel[grid](first, *args, **options)
        else:
            binaries.append(kernel.warmup(first, *args, grid=grid, **options))


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Inside, this thread's launches compile on other threads and do not run, so their results are garbage."""

    def cache_launcher(binary: Any) -> None:
        # Triton 3.6 compiles each in C. None is kept: all load under one module name, so threads can swap them.
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)

    binaries: list[Any] = []
    token = _compiling.set(binaries)
    try:
        with ThreadPoolExecutor() as pool:
            with triton.AsyncCompileMode(pool):
                yield
            list(pool.map(cache_launcher, {each.result() if hasattr(each, "result") else each for each in binaries}))
    finally:
        _compiling.reset(token)


class GpuInfo(NamedTuple):
    capability: tuple[int, int]
    processors: int

    @property
    def has_descriptors(self) -> bool:
        """Later cards copy tiles by descriptor too, but the workstation ones lack the shared memory for our tiles."""
        return self.capability[0] == 9


@functools.cache
def gpu_info(device: torch.device) -> GpuInfo:
    properties = torch.cuda.get_device_properties(device)
    return GpuInfo((properties.major, properties.minor), properties.multi_processor_count)


def describe(tensor: torch.Tensor, *tile: int) -> Any:
    """A descriptor, through which a kernel moves tiles of this size. It reads zeros past the edges."""
    return TensorDescriptor.from_tensor(tensor, list(tile))
