"""gpt-oss's checkpoints: the experts are stacks of MXFP4, and all else is dense.

    <projection>_blocks   uint8 [E, N, K / 32, 16]   pairs of codes, the first in the low nibble
    <projection>_scales   uint8 [E, N, K / 32]       the byte `s` is worth 2 ** (s - 127)

Each expert's slice is read as the layer `experts.<e>.<projection>`. It is `[out, in]`, unlike the model's Parameter.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.checkpoints.compressed_layouts import fp4_pairs
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.fp4 import fp4_weight
from qtrain_kernels.fp4 import MX_GROUP


@dataclass(frozen=True)
class Mxfp4Settings:
    file_stem = "model"

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        return cls()

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        stacks = defaultdict(list)
        for module in shapes:
            stacks[_stack_of(module)].append(module)
        for name, modules in stacks.items():
            if f"{name}_blocks" in tensors or f"{name}_scales" in tensors:
                yield from zip(modules, _read_stack(tensors, name, len(modules), *shapes[modules[0]]), strict=True)

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        """The content is this expert's slice of it."""
        return f"{_stack_of(module)}_blocks", fp4_pairs(weight).unflatten(1, (-1, MX_GROUP // 2))


def _stack_of(module: str) -> str:
    return re.sub(r"\.\d+(?=\.\w+$)", "", module)


def _read_stack(tensors: Tensors, name: str, experts: int, outputs: int, inputs: int) -> list[Weight]:
    if inputs % MX_GROUP:
        raise QtrainError(f"{name}_blocks cannot hold {inputs} inputs, since MXFP4's blocks have {MX_GROUP}")
    scales = tensors.take_exactly(f"{name}_scales", torch.uint8, (experts, outputs, inputs // MX_GROUP))
    blocks = tensors.take_exactly(f"{name}_blocks", torch.uint8, (*scales.shape, MX_GROUP // 2))
    with located(name):
        return list(map(fp4_weight, blocks.flatten(2), scales))
