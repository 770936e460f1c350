"""Chooses between an operation's reference and its Triton kernel, and launches kernels."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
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
_launched: dict[Any, tuple[Any, list[str]]] = {}  # a launch's binary, and the arguments that it had as keywords
_MOST_REMEMBERED = 8192  # sizes count among the traits, and vary from batch to batch
_references_only = ContextVar("references_only", default=False)


def jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function) if triton else function


def constant(value: object) -> Any:
    """A global that kernels may read."""
    return tl.constexpr(value) if tl else value


IS_INTERPRETED = constant(bool(triton and triton.knobs.runtime.interpret))


def triton_version() -> tuple[int, ...]:
    return tuple(map(int, triton.__version__.split(".")[:2])) if triton else ()


def has_gluon() -> bool:
    """Triton's lower-level language is experimental, so only releases that the kernels have compiled with count."""
    return (3, 6) <= triton_version() <= (3, 9) and not IS_INTERPRETED


def uses_triton(device: torch.device) -> bool:
    if device.type not in TRITON_DEVICES or _references_only.get():
        return False
    if triton is None or torch.version.hip:  # some kernels hold NVIDIA's assembly
        cause = "The kernels are for NVIDIA's GPUs" if torch.version.hip else "Triton is not installed"
        warnings.warn(f"{cause}, so qtrain runs its slower PyTorch code on the GPU.", stacklevel=1)
        return False
    return True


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
    device, args = first.device, (first, *args)
    if first.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch(kernel, grid, *args, **options)
    elif (binaries := _compiling.get()) is not None:
        binaries.append(kernel.warmup(*args, grid=grid, **options))
    elif not first.is_cuda or IS_INTERPRETED:
        kernel[grid](*args, **options)
    elif found := _launched.get(key := (id(kernel), device.index, _traits(args), *options.items())):
        binary, names = found
        binary[(*grid, 1, 1)](*args, *[options[name] for name in names])
    else:
        binary, names = kernel[grid](*args, **options), kernel.arg_names[len(args) :]
        if len(_launched) >= _MOST_REMEMBERED:
            _launched.clear()
        # Not if an argument took its default, or if the key would keep a tensor.
        if options.keys() >= set(names) and not any(map(torch.is_tensor, options.values())):
            _launched[key] = binary, names


def _traits(values: Iterable[Any]) -> tuple[Any, ...]:
    """All that Triton could specialize a kernel on. Its own search for the binary takes twice as long."""
    traits: list[Any] = []
    for value in values:
        if (kind := type(value)) is int or value is None:
            traits.append(value)
        elif isinstance(value, torch.Tensor):
            traits += value.dtype, value.data_ptr() % 16
        elif isinstance(value, tuple):
            traits.append(_traits(value))
        elif kind.__name__ == "TensorDescriptor":  # Gluon's too
            traits += kind, value.base.dtype, *value.block_shape
        else:
            traits += kind, id(value) if kind is triton.JITFunction else value
    return tuple(traits)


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
    capability: tuple[int, int]  # NVIDIA's; (0, 0) for AMD's cards, whose numbers mean other things
    processors: int

    @property
    def is_hopper(self) -> bool:
        """Our tiles are tuned for it. Later cards have its descriptors, but not all have its shared memory."""
        return self.capability[0] == 9

    @property
    def has_tensor_memory(self) -> bool:
        return self.capability[0] in (10, 11)


@functools.cache
def gpu_info(device: torch.device) -> GpuInfo:
    properties = torch.cuda.get_device_properties(device)
    capability = (0, 0) if torch.version.hip else (properties.major, properties.minor)
    return GpuInfo(capability, properties.multi_processor_count)


def describe(tensor: torch.Tensor, *tile: int) -> Any:
    """A descriptor, through which a kernel moves tiles of this size. It reads zeros past the edges."""
    return TensorDescriptor.from_tensor(tensor, list(tile))
