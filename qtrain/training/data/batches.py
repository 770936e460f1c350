"""Arranges examples into rows, batches and steps.

The arrangement is a function of the seed alone. Every rank works it out for itself, so ranks agree on a step's token
count without a message, and a resumed run finds its place from the step number.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from qtrain.training.data.encoding import Example
from qtrain_kernels.cross_entropy import IGNORED

Item = TypeVar("Item")
PackedRow = list[Example]

# How many rows stay open for a later, shorter example. More packs tighter and reorders more.
_OPEN_ROWS = 64


class Batch(NamedTuple):
    inputs: dict[str, Tensor]
    targets: int

    def on(self, device: torch.device) -> dict[str, Tensor]:
        return {name: tensor.to(device) for name, tensor in self.inputs.items()}


class Step(NamedTuple):
    """One update: this rank's batches, and the counts over all ranks."""

    batches: list[Batch]
    targets: int
    tokens: int
    world_size: int  # of ranks that take different rows


@dataclass(frozen=True)
class Batching:
    """The ranks of a sequence-parallel group take the same rows, so here they count as one."""

    max_length: int
    packing: bool
    batch_size: int = 1
    grad_accum: int = 1
    rank: int = 0
    world_size: int = 1

    def arrange(self, examples: Sequence[Example], seed: int | None = None, epoch: int = 0) -> list[list[PackedRow]]:
        """One pass over the data, as each step's rows. The last step may be short. Without a seed, in order."""
        if seed is not None:
            examples = [examples[index] for index in np.random.default_rng([seed, epoch]).permutation(len(examples))]
        rows = _pack(examples, self.max_length) if self.packing else [[example] for example in examples]
        return _chunks(rows, self.batch_size * self.grad_accum * self.world_size)

    def epochs(self, examples: Sequence[Example], seed: int | None) -> Iterator[list[list[PackedRow]]]:
        return (self.arrange(examples, seed, epoch) for epoch in itertools.count())

    def largest_shape(self, examples: Sequence[Example]) -> tuple[int, int, int]:
        """Bounds on any batch's rows, its length and its longest example."""
        lengths = [len(example.ids) for example in examples]
        length = min(self.max_length, (sum if self.packing else max)(lengths))
        return min(self.batch_size, len(lengths)), length, max(lengths)

    def step(self, rows: list[PackedRow]) -> Step:
        groups = _chunks(rows, self.batch_size)
        batches = [_collate(group) for group in groups[self.rank :: self.world_size]]
        if len(batches) * self.world_size < len(groups):
            # Every rank must join every collective, so one that has run out takes a batch of no weight.
            batches.append(_collate(groups[0])._replace(targets=0))
        examples = [example for row in rows for example in row]
        return Step(
            batches, sum(example.targets for example in examples), sum(len(e.ids) for e in examples), self.world_size
        )


def _pack(examples: Sequence[Example], max_length: int) -> list[PackedRow]:
    """Put each example, whole, in the first open row that has room."""
    rows: list[PackedRow] = []
    room: list[int] = []
    for example in examples:
        open_rows = range(max(0, len(rows) - _OPEN_ROWS), len(rows))
        index = next((index for index in open_rows if room[index] >= len(example.ids)), len(rows))
        if index == len(rows):
            rows.append([])
            room.append(max_length)
        rows[index].append(example)
        room[index] -= len(example.ids)
    return rows


def _collate(rows: list[PackedRow]) -> Batch:
    """Padding goes on the right, where no real token can see it, so there is no mask; it is told apart by position,
    never by id, since many models pad with their end token."""
    length = max(sum(len(example.ids) for example in row) for row in rows)
    ids = np.zeros((len(rows), length), dtype=np.int64)
    labels = np.full_like(ids, IGNORED)
    positions = np.zeros_like(ids)
    for index, row in enumerate(rows):
        start = 0
        for example in row:
            end = start + len(example.ids)
            ids[index, start:end] = example.ids
            labels[index, start + 1 : end] = np.where(example.trained, example.ids, IGNORED)[1:]
            positions[index, start:] = np.arange(length - start)
            start = end

    inputs = {"input_ids": ids, "labels": labels}
    if any(len(row) > 1 for row in rows):
        inputs["position_ids"] = positions
    return Batch({name: torch.from_numpy(array) for name, array in inputs.items()}, int((labels != IGNORED).sum()))


def _chunks(items: list[Item], size: int) -> list[list[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
