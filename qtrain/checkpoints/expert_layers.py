"""Reads the experts' layers as any other linear layers, and stacks them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor

from qtrain.checkpoints.experts import ExpertWeights
from qtrain.checkpoints.quantization import PackedWeights, Quantization
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.stack import Stack


def read_with_experts(
    settings: Quantization, tensors: Tensors, shapes: Shapes, experts: Sequence[ExpertWeights]
) -> PackedWeights:
    """The quantized layers among `shapes`, and a stack for each part of the experts. Dense ones are joined last."""
    owners = {layer: weights for weights in experts for layer in weights.layer_shapes()}
    shapes = shapes | {layer: shape for weights in experts for layer, shape in weights.layer_shapes().items()}
    begun: dict[ExpertWeights, dict[str, Weight]] = defaultdict(dict)
    dense = dict.fromkeys(experts)
    for layer, weight in settings.read_weights(tensors, shapes):
        if (owner := owners.get(layer)) is None:
            yield layer, weight
            continue
        tensors.drop_spare_bias(layer)
        begun[owner][layer] = weight
        if len(begun[owner]) == owner.shape[0] * len(owner.parts):
            del dense[owner]
            yield owner.name, _stacks(owner, begun.pop(owner))

    for owner, packed in begun.items():
        other = next(layer for layer in owner.layer_shapes() if layer not in packed)
        raise QtrainError(f"{min(packed)} is quantized and {other} is not; qtrain needs one format for them all")
    join_experts(tensors, dense)


def join_experts(tensors: Tensors, experts: Iterable[ExpertWeights]) -> None:
    """Let dense experts be taken as the model's Parameters, however they are stored."""
    for weights in experts:
        if not weights.is_stacked:
            names = [f"{layer}.weight" for layer in weights.layer_shapes()]
            if weights.name in tensors:
                raise QtrainError(f"{weights.name} is in the checkpoint, but so is {names[0]}")
            tensors.combine(names, {weights.name: partial(_joined, weights, names)})


def _joined(weights: ExpertWeights, names: Sequence[str], *stored: Tensor) -> Tensor:
    joined, layers = stored[0].new_empty(weights.parameter_shape), Tensors.of(dict(zip(names, stored, strict=True)))
    for name, place in zip(names, weights.by_layer(joined).values(), strict=True):
        if (layer := layers.take_floats(name, place.shape)).dtype != joined.dtype:
            raise QtrainError(f"{name} is {layer.dtype}, but {names[0]} is {joined.dtype}")
        place.copy_(layer)
    return joined


def _stacks(weights: ExpertWeights, packed: dict[str, Weight]) -> list[Stack]:
    """Gate and up stay apart, since each has scales and an order of inputs of its own."""
    stacks = []
    for part in weights.parts:
        with located(f"{weights.module}.*.{part}"):
            stacks.append(Stack.of([packed[layer] for layer in weights.layers(part)]))
    return stacks
