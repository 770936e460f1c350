"""Weights that stay in the host's memory, and reach the device one layer ahead of their use.

Matmuls ask for their tensors, and the direction of travel follows from the order in which they do. So no hook is
needed, and a backward pass, a recomputation or a call out of turn all get the right weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain.layers.streams import side_stream

Copies = dict[tuple[int, int], Tensor]  # by the original's address and version


class WeightPrefetcher:
    """The device holds two of the `layers` at most: the one at work, and the next."""

    def __init__(self, layers: Sequence[Sequence[Tensor]], device: torch.device) -> None:
        self._layers, self.device = layers, device
        self._held: dict[int, Copies] = {}
        self._current, self._is_copying = -1, False

    def copies_of(self, index: int) -> Copies:
        if index != self._current:
            following = index + 1 if index > self._current or index == 0 else index - 1
            if following == len(self._layers):
                following = index - 1  # the backward pass will want it again
            self._current = index
            self._keep_only(index, following)
            self._start(index)
            self._join()
            self._start(following)
        return self._held[index]

    def release(self) -> None:
        """Free the device. A CUDA graph must begin and end so, since a replay does not pass through here."""
        self._keep_only()
        self._current = -1

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.release()
            self.device = device

    def _keep_only(self, *indices: int) -> None:
        self._join()  # or memory could be reused while a copy still fills it
        self._held = {index: copies for index, copies in self._held.items() if index in indices}

    def _start(self, index: int) -> None:
        if index in self._held or index < 0:
            return
        originals, runtime = self._layers[index], torch.get_device_module(self.device)
        with torch.inference_mode(False):  # they may outlast the call
            self._held[index] = {_key(tensor): torch.empty_like(tensor, device=self.device) for tensor in originals}
        copies = side_stream(self.device, "weights")
        copies.wait_stream(runtime.current_stream(self.device))  # for that memory's last user
        with runtime.stream(copies):
            for tensor in originals:
                self._held[index][_key(tensor)].copy_(tensor, non_blocking=True)
        self._is_copying = True

    def _join(self) -> None:
        if self._is_copying:
            current = torch.get_device_module(self.device).current_stream(self.device)
            current.wait_stream(side_stream(self.device, "weights"))
        self._is_copying = False


class Slot(NamedTuple):
    """One module's slot in a prefetcher. Outside the decoder layers it has no index, and is copied when it is used."""

    prefetcher: WeightPrefetcher
    layer: int | None

    def fetch(self, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        copies = {} if self.layer is None or device != self.prefetcher.device else self.prefetcher.copies_of(self.layer)
        found = [copies.get(_key(tensor)) for tensor in tensors]
        pairs = zip(tensors, found, strict=True)
        return [tensor.to(device, non_blocking=True) if copy is None else copy for tensor, copy in pairs]


def on_host(tensor: Tensor, is_pinned: bool) -> Tensor:
    if tensor.is_cpu and (not is_pinned or tensor.is_pinned()):
        return tensor
    return torch.empty_like(tensor, device="cpu", pin_memory=is_pinned).copy_(tensor)


def _key(tensor: Tensor) -> tuple[int, int]:
    """Not its identity, which checkpointing does not keep."""
    return tensor.data_ptr(), tensor._version
