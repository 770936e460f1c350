"""Gives a sharding wrapper one tensor for all of a layer's packed weights, since it spends Python's time on each.

The packed modules keep their tensors, no longer as Parameters of theirs, but as views of that one while it is whole.
"""

import itertools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qtrain.layers.guards import FrozenParameter
from qtrain.layers.packed import Packed
from qtrain_kernels.sizes import ceil_div

_WORD, _ALIGNMENT = torch.int32, 256  # bytes; the kernels' loads need 16


def flatten(layer: nn.Module, device: torch.device, apart: Container[Tensor] = ()) -> None:
    """Call it just before the layer is sharded, as a unit. Its tensors go to `device`, but for those `apart`."""
    packed = [part for part in layer.modules() if isinstance(part, Packed) and part.first_tensor not in apart]
    if members := list(dict.fromkeys(tensor for part in packed for tensor in part._tensors())):
        for part in packed:
            vars(part).update({name: part._parameters.pop(name) for name in part._tensor_names})
        layer.add_module("packed", Flat(members, device))


class Flat(nn.Module):
    """FSDP2 swaps a whole `words` in, whose storage it then empties and refills. ZeRO-3 sets its `data`."""

    def __init__(self, members: list[Tensor], device: torch.device) -> None:
        super().__init__()
        starts = [0, *itertools.accumulate(ceil_div(x.nbytes, _ALIGNMENT) * _ALIGNMENT for x in members)]
        self._places = [(x, start // x.itemsize, x.shape) for x, start in zip(members, starts, strict=False)]
        self._viewed: Any = None
        words = torch.zeros(starts[-1] // _WORD.itemsize, dtype=_WORD, device=device)
        for member, start, shape in self._places:
            words.view(member.dtype)[start : start + shape.numel()] = member.flatten()
            member.data, vars(member)["ds_shape"] = member.new_empty(0, device=device), shape
        self.words = _Words(words, requires_grad=False)
        self.words.flat = self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "words" and not isinstance(value, DTensor) and value.untyped_storage() is not self._viewed:
            self.view(value)

    @torch.no_grad()
    def view(self, words: Tensor) -> None:
        """Those of a partition, or none, leave the members empty."""
        last, start, shape = self._places[-1]
        is_whole = words.nbytes >= (start + shape.numel()) * last.itemsize
        self._viewed = storage = words.untyped_storage() if is_whole else None
        offset = words.storage_offset() * words.itemsize
        for member, start, shape in self._places:
            own = member.new_empty(0)
            member.data = own if storage is None else own.set_(storage, start + offset // own.itemsize, shape)


class _Words(FrozenParameter):
    flat: Flat

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.flat.view(value)
