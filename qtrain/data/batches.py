"""Arranges examples into rows, batches and steps.

The arrangement is a function of the seed alone. Every rank works it out for itself, so ranks agree on a step's token
count without a message, and a resumed run finds its place from the step number.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qtrain.data.encoding import Example
from qtrain.data.store import OnDemand, lengths_of
from qtrain_kernels.cross_entropy import IGNORED

PackedRow = list[Example]
Epoch = Sequence[Sequence[PackedRow]]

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

    def arrange(self, examples: Sequence[Example], seed: int | None = None, epoch: int = 0) -> Epoch:
        """One pass over the data, as each step's rows. The last step may be short. Without a seed, in order.

        Only indices are arranged. An example is read when its row is asked for.
        """
        order = np.arange(len(examples))
        if seed is not None:
            np.random.default_rng([seed, epoch]).shuffle(order)
        if self.packing:
            row_of = _pack(lengths_of(examples)[order], self.max_length)
            order, bounds = order[row_of.argsort(kind="stable")], np.append(0, np.bincount(row_of).cumsum())
        else:
            bounds = np.arange(len(examples) + 1)
        rows, size = len(bounds) - 1, self.batch_size * self.grad_accum * self.world_size

        def row(number: int) -> PackedRow:
            return [examples[index] for index in order[bounds[number] : bounds[number + 1]]]

        def step(number: int) -> Sequence[PackedRow]:
            return OnDemand(min(size, rows - number * size), lambda index: row(number * size + index))

        return OnDemand(math.ceil(rows / size), step)

    def epochs(self, examples: Sequence[Example], seed: int | None) -> Iterator[Epoch]:
        return (self.arrange(examples, seed, epoch) for epoch in itertools.count())

    def largest_shape(self, examples: Sequence[Example]) -> tuple[int, int, int]:
        """Bounds on any batch's rows, its length and its longest example."""
        lengths = lengths_of(examples)
        longest, packed = int(lengths.max()), min(self.max_length, int(lengths.sum())) if self.packing else 0
        return min(self.batch_size, len(lengths)), max(longest, packed), longest

    def step(self, rows: Sequence[PackedRow]) -> Step:
        groups = [rows[first : first + self.batch_size] for first in range(0, len(rows), self.batch_size)]
        batches = [_collate(group) for group in groups[self.rank :: self.world_size]]
        if len(batches) * self.world_size < len(groups):
            # Every rank must join every collective, so one that has run out takes a batch of no weight.
            batches.append(_collate(groups[0])._replace(targets=0))
        examples = [example for group in groups for row in group for example in row]
        targets, tokens = sum(example.targets for example in examples), sum(len(example.ids) for example in examples)
        return Step(batches, targets, tokens, self.world_size)


def _pack(lengths: NDArray[np.int64], max_length: int) -> NDArray[np.int64]:
    """Each example's row: the first open one that has room for all of it. A longer example has a row to itself."""
    row_of, closed = np.empty_like(lengths), 0
    room: list[int] = []
    for example, length in enumerate(map(int, lengths)):
        index = next((index for index, free in enumerate(room) if free >= length), len(room))
        if index == len(room):
            room.append(max_length)
        room[index] -= length
        row_of[example] = closed + index
        if len(room) > _OPEN_ROWS:
            del room[0]
            closed += 1
    return row_of


def _collate(rows: Sequence[PackedRow]) -> Batch:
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
