"""Holds out a share of several sources' rows, and repeats or thins the rest by each source's weight.

Rows are chosen by a hash of what they hold. So a row and its duplicates fall on one side, and no seed, order or
template moves any.
"""

import json
import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from qtrain.data.encoding import Example
from qtrain.data.rows import Document, Row
from qtrain.data.store import ExampleStore
from qtrain.errors import QtrainError

logger = logging.getLogger(__name__)


class Mixture:
    """Read its `rows`, `note` each example as it is made, and then `divide` them."""

    def __init__(self, sources: Sequence[tuple[str, Iterable[Row]]]) -> None:
        self._named = sources
        self._sources, self._hashes = array("i"), array("Q")  # of each example
        self._current: tuple[int, bytes | None] = 0, None

    def rows(self) -> Iterator[Row]:
        for index, (_, rows) in enumerate(self._named):
            for row in rows:
                self._current = index, None if isinstance(row.fields, Document) else _content(row.fields)
                yield row

    def note(self, example: Example) -> None:
        """A file that is one document is divided by its examples."""
        source, content = self._current
        self._sources.append(source)
        self._hashes.append(xxhash.xxh3_64_intdigest(content or example.ids.tobytes()))

    def divide(
        self, examples: ExampleStore, share: float, weights: Sequence[float]
    ) -> tuple[ExampleStore, ExampleStore]:
        """Into those to train on, and those that are held out."""
        hashes, sources = np.array(self._hashes), np.array(self._sources)
        by_source = [np.flatnonzero(sources == index) for index in range(len(self._named))]
        is_held = np.isin(hashes, np.concatenate([_held_out(hashes[own], share) for own in by_source]))
        if share and not 0 < is_held.sum() < len(hashes):
            raise QtrainError("there are too few different rows to hold any out; give more, or pass --eval_data")
        if share:
            logger.info(f"Holding out {is_held.sum():,} of those examples.")

        repeats = np.zeros(len(hashes), dtype=np.int64)
        for (name, _), own, weight in zip(self._named, by_source, weights or [1] * len(by_source), strict=True):
            own = own[~is_held[own]]
            repeats[own] = int(weight)
            repeats[own[np.argsort(hashes[own], kind="stable")[: round(weight % 1 * len(own))]]] += 1
            if weights:
                tokens = examples.lengths()[own] @ repeats[own]
                logger.info(f"{name}, at weight {weight:g}: {repeats[own].sum():,} examples, {tokens:,} tokens")
        if not repeats.any():
            raise QtrainError("data_weights leaves nothing to train on")
        return examples.only(np.arange(len(hashes)).repeat(repeats)), examples.only(np.flatnonzero(is_held))


def _content(fields: object) -> bytes:
    """Whichever type of file holds it, and in whichever order its columns are."""
    values = fields.values() if isinstance(fields, dict) else [fields]
    texts = (json.dumps(value, default=str) if isinstance(value, list | dict) else str(value) for value in values)
    return repr(sorted(texts)).encode(errors="replace")


def _held_out(hashes: NDArray[np.uint64], share: float) -> NDArray[np.uint64]:
    """At least one row, but never all."""
    rows = np.unique(hashes)
    return rows[: min(max(1, round(share * len(rows))), len(rows) - 1) if share else 0]
