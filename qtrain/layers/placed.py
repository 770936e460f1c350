"""Packed weights that are multiplied, and so have a back end, which may keep them on the host."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from qtrain.formats.base import Weight
from qtrain.layers.backends import Backend
from qtrain.layers.packed import Packed
from qtrain.layers.prefetch import on_host


class Placed(Packed):
    def __init__(self, weight: Weight, compute_dtype: torch.dtype) -> None:
        super().__init__(weight, compute_dtype)
        self._backend = self._token_backend = Backend()  # the second for calls of one token

    @property
    def _device(self) -> torch.device:
        return self._backend.slot.prefetcher.device if self._backend.slot else self.first_tensor.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A weight that a back end keeps on the host goes there, and its prefetcher follows the module."""
        if (slot := self._backend.slot) is None:
            return super()._apply(fn, recurse)
        slot.prefetcher.move_to(device := fn(torch.empty(0, device=self._device)).device)
        is_pinned = device.type == "cuda" and {self._backend.name, self._token_backend.name} != {"cpu"}
        packed = set(self._tensors())
        return super()._apply(lambda tensor: on_host(tensor, is_pinned) if tensor in packed else fn(tensor), recurse)


def backend_of(layer: nn.Module, one_token: bool = False) -> Backend:
    if not isinstance(layer, Placed):
        return Backend()
    return layer._token_backend if one_token else layer._backend


def set_backends(layer: Placed, general: Backend, one_token: Backend) -> None:
    layer._backend, layer._token_backend = general, one_token
