"""Captures work as CUDA graphs, and says what cannot be."""

import contextlib
import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qtrain.distributed.units import is_sharded
from qtrain.engine.placement import hosted_layers
from qtrain.errors import first_line
from qtrain.fused.stock import described, first_unknown
from qtrain.layers.experts.share import held_shares
from qtrain.layers.placed import backend_of
from qtrain.layers.streams import is_capturing, join_side_streams
from qtrain_kernels.runtime import uses_triton

Replay = Callable[[], None]
Result = TypeVar("Result")

_WAITS = ("synchronizing CUDA operation", "Cannot copy between CPU and CUDA")  # in torch's errors
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class NotReplayable(Exception):
    """Its message says what a replay would miss."""


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and uses_triton(device)


def why_python_must_run(*roots: nn.Module, may_be_sharded: bool = False) -> str | None:
    """A replay runs none, so it would miss whatever a hook or an unknown module does besides launching kernels."""
    if not may_be_sharded and any(is_sharded(weight) for root in roots for weight in root.parameters()):
        return "a graph would not run the hooks that gather the weights"
    for root in roots:
        if (part := first_unknown(root, may_be_sharded)) is not None:
            return f"a graph would not call {described(part)}"
        if held_shares(root):
            return "tokens travel to other ranks' experts"
        if any(backend_of(layer).name == "cpu" for layer in hosted_layers(root)):
            return "some layers multiply on the CPU"
        if any(vars(part).get("rope_type") in ("dynamic", "longrope") for part in root.modules()):
            return "the rotary frequencies depend on the batch"
    return None


def uncached_autocast(device: torch.device) -> torch.autocast:
    """For a capture. It must read no cast that will be freed, and leave none that has not been computed."""
    return torch.autocast(
        device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type), False
    )


def is_watched(device: torch.device) -> bool:
    """Whether something of the caller's must see each operation or saved tensor: a counter, an offloader, a graph."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch.is_anomaly_enabled()
        or is_capturing(device)
    )


class Capturer:
    """Its graphs share their memory, so a replay of one overwrites whatever another has left there."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes = device, 0
        self._handle = torch.cuda.graph_pool_handle()
        # cuBLAS has a workspace for each stream. torch 2.11 never frees it, so streams are used again; later releases
        # free it with any graph that was captured there, so no two pools share one.
        # The priority keeps small kernels from queueing behind a side stream's large ones.
        idle = _idle_streams[device]
        self._stream = idle.pop() if idle else torch.cuda.Stream(device, priority=-2)
        weakref.finalize(self, idle.append, self._stream)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Replay]:
        """Nothing in here runs until it is replayed. It must have run before, to compile, plan and calibrate."""
        graph, on_host = torch.cuda.CUDAGraph(), torch.get_rng_state()
        vars(graph)["capturer"] = self  # whose stream is in use for as long as the graph lives
        torch.cuda.synchronize(self.device)  # the capture may free what a side stream is still copying
        torch.cuda.empty_cache()  # a pool cannot use those blocks, nor free them during a capture
        before = torch.cuda.memory_reserved(self.device)
        with _no_collection(), _expandable_segments(), torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            # NCCL's watchdog polls meanwhile, and offloading may pin memory.
            graph.capture_begin(self._handle, capture_error_mode="relaxed")
            try:
                with _no_waiting():
                    yield graph.replay
            finally:
                join_side_streams(self.device)
                with warnings.catch_warnings(action="ignore"):  # that a failed one is empty
                    graph.capture_end()
        self.bytes += torch.cuda.memory_reserved(self.device) - before
        if not torch.equal(on_host, torch.get_rng_state()):
            torch.set_rng_state(on_host)
            raise NotReplayable("the model draws random numbers on the host, as LayerDrop does")

    def unowned(self, x: Tensor) -> Tensor:
        """Its place in the pool, which what is captured later may use too. That lasts as long as any of the graphs."""
        own = x.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
        with torch.inference_mode(False):
            return torch.empty(0, dtype=x.dtype, device=x.device).set_(storage, x.storage_offset(), x.shape, x.stride())


def capture_step(work: Callable[[], Result], device: torch.device) -> Callable[[], Result] | None:
    """Of generation. Each replay writes into the same result. None, with a warning, if Python must take the steps."""
    try:
        with uncached_autocast(device), Capturer(device).capturing() as replay:
            result = work()
    except (NotReplayable, RuntimeError) as error:  # such a step has run as Python, so the capture is the cause
        warn_of_no_graph(first_line(error))
        return None

    def step() -> Result:
        replay()
        return result

    return step


def warn_of_no_graph(reason: str) -> None:
    warnings.warn(f"generate runs without a CUDA graph: {reason}.", stacklevel=1)


@contextlib.contextmanager
def _expandable_segments() -> Iterator[None]:
    """Freed blocks then join, where separate segments would each keep a gap for good. A user's own setting prevails."""
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    own, change = settings["PYTORCH_CUDA_ALLOC_CONF"], torch._C._accelerator_setAllocatorSettings
    change(f"expandable_segments:{bool(torch.version.cuda)},{own}".rstrip(","))
    try:
        yield
    finally:
        change(f"expandable_segments:{settings['expandable_segments']}")
        change(own)  # which alone would leave that option as it is


@contextlib.contextmanager
def _no_waiting() -> Iterator[None]:
    """Raises before the wait, which would spoil the capture and leave torch's generator unusable."""
    before: Any = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in _WAITS):
            raise NotReplayable("the model's code waits for the GPU") from None
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old model's pinned memory records events, which a capture would swallow and leave invalid."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
