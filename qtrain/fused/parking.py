"""Holds layers' inputs in pinned host memory between the two passes. The copies run beside the layers' own work."""

import torch
from torch import Tensor


class Parking:
    """A stack, for one pass at a time. Its host buffers last, since a CUDA graph replays their addresses."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._copies = device, torch.cuda.Stream(device)
        self._buffers: list[Tensor] = []
        self._parked: list[Tensor] = []
        self._leaving: Tensor | None = None  # held until its copy is done, or its memory would be reused too soon
        self._arriving: Tensor | None = None

    def clear(self) -> None:
        """Forget a pass that never ran backward."""
        if self._parked:
            self._join()
        self._parked, self._arriving = [], None

    def park(self, tensor: Tensor) -> Tensor:
        depth = len(self._parked)
        if depth == len(self._buffers) or len(self._buffers[depth]) < tensor.nbytes:
            self._buffers[depth : depth + 1] = [torch.empty(tensor.nbytes, dtype=torch.uint8, pin_memory=True)]
        self._parked.append(self._buffers[depth][: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
        self._leaving = self._start_copy(self._parked[-1], tensor.contiguous())[1]
        return self._parked[-1]

    def fetch(self, parked: Tensor) -> Tensor:
        """Return the last tensor parked, and start on the one before."""
        assert self._parked and self._parked[-1] is parked, "a later pass has taken this one's place"
        tensor = self._start_fetch() if self._arriving is None else self._arriving
        self._join()
        self._parked.pop()
        self._arriving = self._start_fetch() if self._parked else None
        return tensor

    def _start_fetch(self) -> Tensor:
        return self._start_copy(torch.empty_like(self._parked[-1], device=self._device), self._parked[-1])[0]

    def _start_copy(self, target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        self._join()
        with torch.cuda.stream(self._copies):
            return target.copy_(source, non_blocking=True), source

    def _join(self) -> None:
        """Each stream waits for what the other has queued."""
        work = torch.cuda.current_stream(self._device)
        self._copies.wait_stream(work)
        work.wait_stream(self._copies)
        self._leaving = None
