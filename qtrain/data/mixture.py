"""Holds out a share of several sources' rows, and repeats or thins the rest by each source's weight.

Rows are chosen by a hash of their words. So a row and its duplicates fall on one side, and no seed, order, layout,
spacing or template moves any. An example that only has the same tokens as a held-out one follows it.
"""

import json
import logging
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from qtrain.data.encoding import Example
from qtrain.data.rows import Chat, Completion, Document, Row
from qtrain.data.store import ExampleStore
from qtrain.data.tokenized import Tokenized
from qtrain.errors import QtrainError

logger = logging.getLogger(__name__)


class Mixture:
    """Read its `rows`, `note` each example as it is made, and then `divide` them."""

    def __init__(self, sources: Sequence[tuple[str, Iterable[Row]]]) -> None:
        self._named = sources
        self._sources, self._hashes, self._token_hashes = array("i"), array("Q"), array("Q")  # of each example
        self._source, self._is_whole_file = 0, False

    def rows(self) -> Iterator[Row]:
        for index, (_, rows) in enumerate(self._named):
            for row in rows:
                self._source, self._is_whole_file = index, isinstance(row.fields, Document)
                yield row

    def note(self, row: Any, example: Example) -> None:
        """`row` is as it was understood, without its unused columns. A file that is one document goes by examples."""
        if self._is_whole_file or isinstance(row, Tokenized):
            content = (example if self._is_whole_file else row).ids.tobytes()
        else:
            content = json.dumps([unicodedata.normalize("NFKC", text).split() for text in _texts(row)]).encode()
        self._sources.append(self._source)
        self._hashes.append(xxhash.xxh3_64_intdigest(content))
        self._token_hashes.append(xxhash.xxh3_64_intdigest(example.ids.tobytes()))

    def divide(
        self, examples: ExampleStore, share: float, weights: Sequence[float]
    ) -> tuple[ExampleStore, ExampleStore]:
        """Into those to train on, and those that are held out."""
        hashes, sources = np.array(self._hashes), np.array(self._sources)
        by_source = [np.flatnonzero(sources == index) for index in range(len(self._named))]
        chosen = np.unique(np.concatenate([_held_out(hashes[own], share) for own in by_source]))
        is_held = np.isin(hashes, chosen)
        is_held = np.isin(token_hashes := np.array(self._token_hashes), token_hashes[is_held])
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
        held_out = examples.only(np.flatnonzero(is_held))
        held_out.choice = xxhash.xxh3_64_hexdigest(chosen.tobytes())
        return examples.only(np.arange(len(hashes)).repeat(repeats)), held_out


def _texts(row: Any) -> list[str]:
    if isinstance(row, Chat):
        return [message["content"] for message in row.messages]
    return [row.prompt, row.completion] if isinstance(row, Completion) else list(row.pieces)


def _held_out(hashes: NDArray[np.uint64], share: float) -> NDArray[np.uint64]:
    """At least one row, but never all."""
    rows = np.unique(hashes)
    return rows[: min(max(1, round(share * len(rows))), len(rows) - 1) if share else 0]
