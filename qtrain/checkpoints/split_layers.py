"""Layers that a checkpoint holds in halves. GPTQModel stores a fused `gate_up_proj` as `gate_proj` and `up_proj`."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from qtrain.checkpoints.tensors import Tensors
from qtrain.errors import QtrainError

HALVES = {"gate_up_proj": ("gate_proj", "up_proj")}
_OUTPUT_AXES = {"qweight": 1, "qzeros": 1, "scales": 1, "g_idx": None, "weight": 0, "bias": 0}


def join_halves(tensors: Tensors, layers: Iterable[str]) -> None:
    """Let the tensors of these layers be taken as if they were stored whole."""
    for layer in layers:
        for key, axis in _OUTPUT_AXES.items():
            if names := _stored_halves(name := f"{layer}.{key}", tensors):
                tensors.combine(names, {name: partial(_joined, names, axis)})


def as_stored(name: str, tensor: Tensor, stored: Tensors) -> dict[str, Tensor]:
    """A layer's new codes, in halves if those `stored` are."""
    if not (names := _stored_halves(name, stored)):
        return {name: tensor}
    return dict(zip(names, tensor.chunk(2, _OUTPUT_AXES[name.rpartition(".")[2]] or 0), strict=True))


def _stored_halves(name: str, tensors: Tensors) -> list[str]:
    layer, _, key = name.rpartition(".")
    parent, _, own = layer.rpartition(".")
    names = [f"{parent}.{half}.{key}" for half in HALVES.get(own, ())]
    return names if name not in tensors and all(half in tensors for half in names) else []


def _joined(names: list[str], axis: int | None, first: Tensor, second: Tensor) -> Tensor:
    are_alike = first.shape == second.shape and first.dtype == second.dtype
    if not (are_alike and (torch.equal(first, second) if axis is None else first.ndim > axis)):
        raise QtrainError(
            f"{' and '.join(names)} are halves of one layer, but differ in their bits, groups or order of inputs"
        )
    return first if axis is None else torch.cat([first, second], axis)
