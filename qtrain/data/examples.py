"""A whole source as examples that fit `max_length`, with a count of everything that was cut or left out."""

import hashlib
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from qtrain.data.columns import USUAL_COLUMNS, Columns
from qtrain.data.encoding import Encoder, Example
from qtrain.data.rows import Chat, Completion, Document, Row, require_no_mask, understand, unused_columns
from qtrain.data.store import ExampleStore, lengths_of
from qtrain.data.tokenized import Tokenized
from qtrain.data.values import listed
from qtrain.errors import QtrainError, located
from qtrain_kernels.sizes import ceil_div

logger = logging.getLogger(__name__)

_EMPTY = "rows dropped for an empty question, answer or text"
_ANSWERLESS = "rows dropped because the prompt alone fills max_length={}"
_TRUNCATED = "rows truncated to max_length={}"
_UNASKED = "chats with an empty turn of the user's"
_SPECIAL = "rows of raw text with special tokens inside, which count as such"
_MOST_COLUMNS_NAMED, _SAMPLED = 20, 100


def read_examples(
    name: str,
    rows: Iterable[Row],
    encoder: Encoder,
    max_length: int,
    keeps_all: bool = False,
    columns: Columns = USUAL_COLUMNS,
    whole_up_to: float | None = None,
    note_example: Callable[[object, Example], None] | None = None,
) -> ExampleStore:
    """A long document is cut into several examples, and so is any row with `keeps_all`.

    Other long rows lose their ends, unless `whole_up_to` gives the model's positions: then they must fit those.
    """
    examples, targets = ExampleStore(), 0
    counts, first_places = Counter[str](), dict[str, str]()
    unused, absent = dict[str, None](), columns.absent_from([])
    for place, fields in rows:
        fates: set[str] = set()
        with located(place):
            row = understand(fields, columns)
            if isinstance(row, Document) and isinstance(fields, dict) and not keeps_all:
                require_no_mask(fields, columns)
            cut_at = max_length if keeps_all or not whole_up_to or isinstance(row, Document) else sys.maxsize
            for example in _fitted(row, encoder, cut_at, keeps_all, fates):
                _require_positions(example, whole_up_to)
                examples.append(example)
                if note_example:
                    note_example(row, example)
                examples.has_chats |= isinstance(row, Chat)
                targets += example.targets
        for fate in sorted(fates):
            counts[fate] += 1
            first_places.setdefault(fate, place)
        if isinstance(fields, dict):
            absent &= columns.absent_from(fields)
            if _EMPTY not in fates and len(unused) < _MOST_COLUMNS_NAMED:
                unused |= dict.fromkeys(unused_columns(fields, columns))

    notes = [f"{fate.format(max_length)}: {count:,} (first at {first_places[fate]})" for fate, count in counts.items()]
    if not examples:
        raise QtrainError(f"{name}: nothing to train on: {'; '.join(notes) or 'it has no rows'}")
    if absent:
        raise QtrainError(f"{name}: --columns names {', '.join(sorted(absent))}, but no row has such a column")
    tokens = int(lengths_of(examples).sum())
    logger.info(f"{name}: {len(examples):,} examples, {tokens:,} tokens, {targets:,} of them trained")
    if unused:
        logger.info(f"columns not used: {listed(unused)}")
    for note in notes:
        logger.warning(note)
    return examples


def end_to_end(examples: Sequence[Example], seed: int | None, most: int) -> Tensor:
    """The first `most` of their tokens, prompts included. With a seed, the examples are shuffled."""
    order = np.arange(len(examples)) if seed is None else np.random.default_rng(seed).permutation(len(examples))
    needed = np.searchsorted(lengths_of(examples)[order].cumsum(), most) + 1
    return torch.from_numpy(np.concatenate([examples[index].ids for index in order[:needed]])[:most])


def are_in_template(examples: Sequence[Example], encoder: Encoder) -> bool:
    """Whether any of a sample is a chat, as rows of text or tokens are once the template has been applied to them."""
    if (opening := encoder.answer_opening()) in ("", encoder.tokenizer.eos_token):  # which ends raw text too
        return False
    sample = range(0, len(examples), ceil_div(len(examples), _SAMPLED))
    return any(opening in encoder.tokenizer.decode(examples[index].ids.tolist()) for index in sample)


def largest_id(examples: Sequence[Example]) -> int:
    return int(max(example.ids.max() for example in examples))


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.ids.tobytes() + example.trained.tobytes())
    return digest.hexdigest()


def _require_positions(example: Example, positions: float | None) -> None:
    if positions and len(example.ids) > positions:
        raise QtrainError(
            f"this row has {len(example.ids):,} tokens, and the model only {positions:,} positions. Shorten it, or "
            f"pass --max_length {positions} to cut the end off every such row"
        )


def _fitted(
    row: Document | Completion | Chat | Tokenized | None,
    encoder: Encoder,
    max_length: int,
    keeps_all: bool,
    fates: set[str],
) -> Iterator[Example]:
    """Adds to `fates` what the user should hear of this row."""
    if row is None:
        fates.add(_EMPTY)
    elif isinstance(row, Document):
        yield from _fitted_document(row, encoder, max_length, fates)
    else:
        yield from _fitted_answers(row, encoder, max_length, keeps_all, fates)


def _fitted_document(document: Document, encoder: Encoder, max_length: int, fates: set[str]) -> Iterator[Example]:
    fates.add(_EMPTY)
    for window in _windows(encoder.encode_document(document), max_length):
        if encoder.has_special_token_inside(window):
            fates.add(_SPECIAL)
        if window.targets:
            fates.discard(_EMPTY)
            yield window


def _fitted_answers(
    row: Completion | Chat | Tokenized, encoder: Encoder, max_length: int, keeps_all: bool, fates: set[str]
) -> Iterator[Example]:
    if isinstance(row, Chat) and any(turn["role"] == "user" and not turn["content"].strip() for turn in row.messages):
        fates.add(_UNASKED)
    for example in encoder.encode_all(row, note=fates.add):
        if isinstance(row, Completion) and encoder.has_special_token_inside(example):
            fates.add(_SPECIAL)
        if not example.targets:
            fates.add(_EMPTY)
        elif keeps_all:
            yield from _windows([example], max_length)
        elif (start := example.cut(0, max_length)).targets:
            if len(example.ids) > max_length:
                fates.add(_TRUNCATED)
            yield start
        else:
            fates.add(_ANSWERLESS)


def _windows(stretches: Iterable[Example], length: int) -> Iterator[Example]:
    """The stretches end to end, cut anew."""
    rest = None
    for stretch in stretches:
        if rest is not None:
            stretch = Example(np.append(rest.ids, stretch.ids), np.append(rest.trained, stretch.trained))
        whole = len(stretch.ids) // length * length
        yield from (stretch.cut(first, first + length) for first in range(0, whole, length))
        rest = stretch.cut(whole, None)
    if rest is not None and len(rest.ids):
        yield rest
