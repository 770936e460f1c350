"""Holds what layers save in pinned host memory between the two passes. The copies run beside the layers' own work."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from qtrain.layers.streams import is_capturing, side_stream
from qtrain_kernels.sizes import next_power_of_2

# The host's allocator rounds a pinned buffer up to a power of two. In chunks, only a tensor's last one is rounded, and
# rows of any length use the same buffers.
_CHUNK = 2**27


def pinned_bytes(size: int) -> int:
    """What offloading a tensor of that many bytes takes on the host."""
    rest = size % _CHUNK
    return size - rest + (rest and next_power_of_2(rest))


class ActivationOffload:
    """Its host buffers last and are used again. Those that a CUDA graph has used serve only graphs from then on, since
    a replay may come between another pass's forward and backward."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._copies = device, side_stream(device, "activations")
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size
        self._free_in_graphs: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._last: dict[bool, weakref.ref[Offloaded]] = {}  # in a capture, and outside one
        self._in_flight: Sequence[Tensor] = ()  # held until copied, or their memory would be reused too soon

    def __deepcopy__(self, memo: object) -> Self:
        return type(self)(self.device)

    def offload(self, tensors: Sequence[Tensor]) -> "Offloaded":
        # Each comes back with the same order in memory, on which attention's backward kernels count.
        layouts = [torch.empty_like(tensor, device="meta") for tensor in tensors]
        chunks = _chunks_of(map(_laid_out, tensors, layouts))
        sizes = [pinned_bytes(len(chunk)) for chunk in chunks]
        is_captured = is_capturing(self.device)
        free = self._free_in_graphs if is_captured else self._free
        buffers = [_take(free[size] or self._free[size], size) for size in sizes]
        on_host = [buffer[: len(chunk)] for buffer, chunk in zip(buffers, chunks, strict=True)]
        offloaded = Offloaded(self, layouts, on_host, self._last.get(is_captured))
        weakref.finalize(offloaded, _give_back, free, buffers)
        self._last[is_captured] = weakref.ref(offloaded)
        self.start_copies(on_host, chunks, chunks)
        return offloaded

    def start_copies(self, targets: Sequence[Tensor], sources: Sequence[Tensor], on_device: Sequence[Tensor]) -> None:
        self.join()
        with torch.cuda.stream(self._copies):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._in_flight = on_device

    def join(self) -> None:
        """Each stream waits for what the other has queued."""
        work = torch.cuda.current_stream(self.device)
        self._copies.wait_stream(work)
        work.wait_stream(self._copies)
        self._in_flight = ()


class Offloaded:
    def __init__(
        self,
        offload: ActivationOffload,
        layouts: list[Tensor],
        on_host: list[Tensor],
        previous: "weakref.ref[Offloaded] | None",
    ) -> None:
        self._offload, self._layouts, self._on_host, self._previous = offload, layouts, on_host, previous
        self._arriving: list[Tensor] = []
        self._was_fetched = False

    def fetch(self) -> list[Tensor]:
        tensors, self._arriving = self._arriving or self._start_fetch(), []
        self._offload.join()
        return tensors

    def prefetch_previous(self) -> None:
        """Start on what was offloaded before it, which is wanted next."""
        if (previous := self._previous and self._previous()) and not previous._was_fetched:
            previous._arriving = previous._start_fetch()

    def _start_fetch(self) -> list[Tensor]:
        self._was_fetched = True
        tensors = [torch.empty_like(layout, device=self._offload.device) for layout in self._layouts]
        self._offload.start_copies(_chunks_of(tensors), self._on_host, tensors)
        return tensors


def _laid_out(tensor: Tensor, layout: Tensor) -> Tensor:
    """A copy only if it has gaps."""
    is_dense = tensor.stride() == layout.stride()
    return tensor if is_dense else torch.empty_like(layout, device=tensor.device).copy_(tensor)


def _chunks_of(dense: Iterable[Tensor]) -> list[Tensor]:
    """Views of their bytes."""
    return [chunk for x in dense for chunk in x.as_strided([x.numel()], [1]).view(torch.uint8).split(_CHUNK)]


def _take(free: list[Tensor], size: int) -> Tensor:
    return free.pop() if free else torch.empty(size, dtype=torch.uint8, pin_memory=True)


def _give_back(free: defaultdict[int, list[Tensor]], buffers: list[Tensor]) -> None:
    for buffer in buffers:
        free[len(buffer)].append(buffer)
