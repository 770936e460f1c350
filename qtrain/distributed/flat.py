"""Gives a sharding wrapper one tensor for all of a layer's packed weights, since it spends Python's time on each.

The packed modules keep their tensors, no longer as Parameters of theirs, but as views of that one while it is whole.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qtrain.distributed.units import gather_as_one_unit, outermost_layers, read_by_several_units
from qtrain.layers.guards import FrozenParameter
from qtrain.layers.packed import Packed
from qtrain_kernels.sizes import ceil_div

_WORD, _ALIGNMENT = torch.int32, 128  # bytes: a cache line, where the kernels' loads need 16


def flattened_layers(model: nn.Module, device: torch.device, apart: Iterable[Tensor] = ()) -> Iterator[nn.Module]:
    """Shard each as a unit before taking the next, since its packed tensors have just gone to `device`. Those that are
    `apart`, or that several layers read, stay as they are."""
    apart = read_by_several_units(model).union(apart)
    for layer in outermost_layers(model):
        packed = [part for part in layer.modules() if isinstance(part, Packed) and part.first_tensor not in apart]
        if members := list(dict.fromkeys(tensor for part in packed for tensor in part._tensors())):
            for part in packed:
                vars(part).update({name: part._parameters.pop(name) for name in part._tensor_names})
            layer.add_module("packed", Flat(members, device))
        gather_as_one_unit(layer)
        yield layer


class Flat(nn.Module):
    """FSDP2 swaps a whole `words` in, whose storage it then empties and refills. ZeRO-3 sets its `data`.

    Outside a call of the layer the members have no values, whatever their shapes say.
    """

    def __init__(self, members: list[Tensor], device: torch.device) -> None:
        super().__init__()
        starts = [0, *itertools.accumulate(ceil_div(x.nbytes, _ALIGNMENT) * _ALIGNMENT for x in members)]
        self._places = [
            (x, start // x.itemsize, torch.empty(x.shape, device="meta"))
            for x, start in zip(members, starts, strict=False)
        ]
        self._bytes, self._viewed = starts[-1], None
        words = torch.zeros(self._bytes // _WORD.itemsize, dtype=_WORD, device=device)
        for member, start, like in self._places:
            words.view(member.dtype)[start : start + like.numel()] = member.flatten()
            member.data, vars(member)["ds_shape"] = member.new_empty(0, device=device), like.shape
        self.words = _Words(words, requires_grad=False)
        self.words.flat = self
        self.view(words[:0])  # or the members would keep these words after the wrapper has let them go

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "words" and not isinstance(value, DTensor) and value.untyped_storage() is not self._viewed:
            self.view(value)

    def view(self, words: Tensor) -> None:
        """Any but the whole words leave the members empty."""
        storage: Any = words.untyped_storage() if words.nbytes == self._bytes else None
        self._viewed, offset = storage, words.storage_offset() * words.itemsize
        for member, start, like in self._places:
            if storage is None:
                member.data = member.new_empty(0)
            else:
                place = start + offset // member.itemsize, like.shape, like.stride()
                member.data = member.new_empty(0).set_(storage, *place)


class _Words(FrozenParameter):
    flat: Flat

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.flat.view(value)
