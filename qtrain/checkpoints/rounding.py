"""Rounds a dense checkpoint's linear layers as they load, with no calibration."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.skeleton import linear_shapes, out_by_in
from qtrain.checkpoints.tensors import Tensors
from qtrain.errors import located
from qtrain.formats.base import Weight
from qtrain.formats.block_fp8 import round_to_fp8
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.formats.nf4 import round_to_nf4
from qtrain.rules import EVERY, Rules, matches

# At 4 bits, groups of 64 lose more than NF4 does (docs/checkpoints.md).
ROUNDINGS: dict[str, Callable[[Tensor], Weight]] = {
    "int4": partial(round_to_nearest, bits=4, group_size=32),
    "int8": partial(round_to_nearest, bits=8, group_size=128),
    "nf4": round_to_nf4,
    "fp8": round_to_fp8,
}


def parse_rounding(quantize: object) -> Rules | None:
    """None if nothing is to be rounded."""
    rules = Rules.parse("quantize", "none" if quantize is None else quantize, [*ROUNDINGS, "none"])
    return rules if set(rules.choices.values()) - {"none"} else None


def rounded_weights(
    model: PreTrainedModel, tensors: Tensors, rules: Rules, device: torch.device
) -> Iterator[tuple[str, Weight]]:
    """The head is rounded only if a rule names it."""
    for name, choice in rules.choose(linear_shapes(model)).items():
        if choice == "none":
            continue
        if (module := model.get_submodule(name)) is model.get_output_embeddings():
            if not any(matches(pattern, name) for pattern in rules.choices if pattern != EVERY):
                continue
            # A tied head gets a rounded copy of the embedding, which stays dense.
            tensors.tie([key for key, held in model.named_parameters(remove_duplicate=False) if held is module.weight])
        dense = tensors.take_floats(f"{name}.weight", module.weight.shape).to(device)
        with located(name):
            weight = ROUNDINGS[choice](out_by_in(module, dense))
        del dense  # or it would last while the next one is read
        yield name, weight
