"""Holds what layers save in pinned host memory between the two passes. The copies run beside the layers' own work."""

from collections.abc import Sequence

import torch
from torch import Tensor


class ActivationOffload:
    """A stack, for one pass at a time. Its host buffers last, since a CUDA graph replays their addresses."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._copies = device, torch.cuda.Stream(device)
        self._buffers: dict[tuple[int, int], Tensor] = {}
        self._offloaded: list[list[Tensor]] = []
        self._leaving: Sequence[Tensor] = ()  # held until their copy is done, or their memory would be reused too soon
        self._arriving: list[Tensor] = []

    def clear(self) -> None:
        """Forget a pass that never ran backward."""
        if self._offloaded:
            self._join()
        self._offloaded, self._arriving = [], []

    def offload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self._offloaded.append([self._host_twin(slot, tensor) for slot, tensor in enumerate(tensors)])
        self._start_copies(self._offloaded[-1], tensors)
        self._leaving = tensors
        return self._offloaded[-1]

    def fetch(self, offloaded: list[Tensor]) -> list[Tensor]:
        """Return the last tensors offloaded, and start on those before."""
        assert self._offloaded and self._offloaded[-1] is offloaded, "a later pass has taken this one's place"
        tensors = self._arriving or self._start_fetch()
        self._join()
        self._offloaded.pop()
        self._arriving = self._start_fetch() if self._offloaded else []
        return tensors

    def _host_twin(self, slot: int, tensor: Tensor) -> Tensor:
        """With the same order in memory, on which attention's backward kernels count."""
        place = len(self._offloaded), slot
        if place not in self._buffers or len(self._buffers[place]) < tensor.nbytes:
            self._buffers[place] = torch.empty(tensor.nbytes, dtype=torch.uint8, pin_memory=True)
        strides = torch.empty_like(tensor, device="meta").stride()
        return self._buffers[place][: tensor.nbytes].view(tensor.dtype).as_strided(tensor.shape, strides)

    def _start_fetch(self) -> list[Tensor]:
        tensors = [torch.empty_like(offloaded, device=self._device) for offloaded in self._offloaded[-1]]
        self._start_copies(tensors, self._offloaded[-1])
        return tensors

    def _start_copies(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self._join()
        with torch.cuda.stream(self._copies):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

    def _join(self) -> None:
        """Each stream waits for what the other has queued."""
        work = torch.cuda.current_stream(self._device)
        self._copies.wait_stream(work)
        work.wait_stream(self._copies)
        self._leaving = ()
