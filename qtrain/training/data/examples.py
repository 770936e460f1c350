"""A whole source as examples that fit `max_length`, with a count of everything that was cut or left out."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from qtrain.errors import QtrainError, located
from qtrain.training.data.encoding import Encoder, Example
from qtrain.training.data.rows import Document, understand, unused_columns
from qtrain.training.data.sources import Row

logger = logging.getLogger(__name__)


def read_examples(
    name: str, rows: Iterable[Row], encoder: Encoder, max_length: int, keeps_all: bool = False
) -> list[Example]:
    """A long document is cut into several examples. So is any row with `keeps_all`; else a long one loses its end."""
    examples: list[Example] = []
    empty: list[str] = []
    answerless: list[str] = []
    truncated: list[str] = []
    unused: dict[str, None] = {}
    for place, fields in rows:
        with located(place):
            row = understand(fields)
            example = None if row is None else encoder.encode(row)
        if row is not None:
            unused |= dict.fromkeys(name for name in unused_columns(fields) if fields[name] not in (None, ""))
        if example is None or not example.targets:
            empty.append(place)
        elif isinstance(row, Document):
            examples += [window for window in _windows(example, max_length) if window.targets]
        elif keeps_all:
            examples += _windows(example, max_length)
        elif (start := next(_windows(example, max_length))).targets:
            examples.append(start)
            truncated += [place] * (len(example.ids) > max_length)
        else:
            answerless.append(place)

    losses = [
        f"{fate}: {len(places)} (first at {places[0]})"
        for fate, places in [
            ("rows dropped for an empty question, answer or text", empty),
            (f"rows dropped because the prompt alone fills max_length={max_length}", answerless),
            (f"rows truncated to max_length={max_length}", truncated),
        ]
        if places
    ]
    if not examples:
        raise QtrainError(f"{name}: nothing to train on: {'; '.join(losses) or 'it has no rows'}")
    tokens, targets = sum(len(example.ids) for example in examples), sum(example.targets for example in examples)
    logger.info(f"{name}: {len(examples):,} examples, {tokens:,} tokens, {targets:,} of them trained")
    if unused:
        logger.info(f"columns not used: {', '.join(unused)}")
    for loss in losses:
        logger.warning(loss)
    return examples


def end_to_end(examples: Sequence[Example], seed: int | None) -> Tensor:
    """All their tokens, prompts included. With a seed, the examples are shuffled."""
    order = range(len(examples)) if seed is None else np.random.default_rng(seed).permutation(len(examples))
    return torch.from_numpy(np.concatenate([examples[index].ids for index in order]))


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.ids.tobytes() + example.trained.tobytes())
    return digest.hexdigest()


def _windows(example: Example, length: int) -> Iterator[Example]:
    for first in range(0, len(example.ids), length):
        yield Example(example.ids[first : first + length], example.trained[first : first + length])
