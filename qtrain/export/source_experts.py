"""Lays packed experts out as a checkpoint's tensors."""

from collections import defaultdict
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from qtrain.checkpoints.experts import ExpertWeights, expert_weights
from qtrain.checkpoints.quantization import Quantization
from qtrain.checkpoints.rounding import rounded_parts
from qtrain.checkpoints.tensors import Tensors
from qtrain.errors import located
from qtrain.export.requantize import packed_experts, quantized_layers
from qtrain.export.rounded_layout import Layout
from qtrain.export.shards import Replacements
from qtrain.formats.base import Format
from qtrain.formats.stack import Stack
from qtrain.layers.experts.stacks import stacks_of
from qtrain.layers.linear import stored_weight


def as_rounded_layers(
    stored: list[ExpertWeights], skeleton: PreTrainedModel, base: PreTrainedModel
) -> list[ExpertWeights]:
    """A stack that was rounded is written as its family's layers, since no standard format has stacks."""
    packed = packed_experts(base)
    return [
        replace(own, parts=usual.parts) if own.is_stacked and own.name in packed else own
        for own, usual in zip(stored, expert_weights(skeleton), strict=True)
    ]


def rounded_formats(
    skeleton: PreTrainedModel, base: PreTrainedModel, experts: list[ExpertWeights]
) -> dict[str, Format | None]:
    """A `*` in a name stands for every expert. Those that are dense have None."""
    packed = packed_experts(base)
    formats: dict[str, Format | None] = {}
    formats |= {name: stored_weight(layer).format for name, layer in quantized_layers(skeleton, base).items()}
    for weights in experts:
        form = None
        if weights.name in packed:
            (stack,) = stacks_of(packed[weights.name].experts, weights.projection)
            with located(weights.name):
                form = rounded_parts(stack.expert(0), len(weights.parts))[0].format
        formats |= {f"{weights.module}.*.{part}": form for part in weights.parts}
    return formats


def rounded_experts(weights: ExpertWeights, stack: Stack, layout: Layout) -> Replacements:
    layers = {
        f"{expert}.{part}": layout.tensors(weight)
        for expert in range(stack.experts)
        for part, weight in zip(weights.parts, rounded_parts(stack.expert(expert), len(weights.parts)), strict=True)
    }
    if weights.is_stacked:
        return {weights.name: {f"{layer}.{key}": own[key] for layer, own in layers.items() for key in own}}
    return {f"{weights.module}.{layer}.weight": own for layer, own in layers.items()}


def expert_codes(weights: ExpertWeights, stacks: list[Stack], settings: Quantization, stored: Tensors) -> Replacements:
    """Where all the experts' codes are one tensor, each gives its slice of that."""
    found = defaultdict(list)
    for part, stack in zip(weights.parts, stacks, strict=True):
        for expert, layer in enumerate(weights.layers(part)):
            name, codes = settings.stored_codes(layer, stack.expert(expert), stored)
            found[name].append(codes)
    return {name: {name.rpartition(".")[2]: torch.stack(own) if own[1:] else own[0]} for name, own in found.items()}
