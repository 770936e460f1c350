"""Reads CSV and TSV files as spreadsheets and people save them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from qtrain.data import limits
from qtrain.data.columns import OPTIONAL, Columns, column_name
from qtrain.data.rows import Row
from qtrain.data.stray_quotes import StrayQuotes
from qtrain.data.text_files import TextFile
from qtrain.data.values import as_list
from qtrain.errors import QtrainError, located

logger = logging.getLogger(__name__)

_HEADER_LINES = 20  # the header is among so many, blank ones aside
_LONGEST_HEADER = 2**16
_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def read_table(file: TextFile, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(2 * limits.ROW_CHARACTERS)  # its own is 128 KiB, less than a long document
    header = _find_header(file, columns)
    names, plain_names = header.names, list(map(column_name, header.names))
    line, characters = header.line + 1, 0
    lines: list[str] = []  # of the row that is being read

    def body() -> Iterator[str]:
        nonlocal characters
        for text in itertools.islice(file.lines(), header.line, None):
            if (characters := characters + len(text)) > limits.ROW_CHARACTERS + 1:
                raise QtrainError(f"{file.name}, line {line}: {limits.TOO_LONG}; is a quote left open?")
            lines.append(text)
            yield text

    # A space after each delimiter is the file's style only if the header has it too; otherwise it is text.
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    reader = csv.reader(body(), delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    stray_quotes = StrayQuotes(header.delimiter, len(names), spaced)
    try:
        for cells in reader:
            place, line, characters = f"{file.name}, line {line}", header.line + reader.line_num + 1, 0
            stray_quotes.check(place, lines, cells)
            lines.clear()
            if not any(cell.strip() for cell in cells) or _repeats(cells, plain_names):
                continue
            if any(cell.strip() for cell in cells[len(names) :]):
                raise QtrainError(
                    f"{place}: {len(cells)} cells under {len(names)} columns; "
                    f"put quotes around text that contains {header.delimiter!r}"
                )
            with located(place):
                fields = _with_chat_pair(dict(itertools.zip_longest(names, cells[: len(names)])), columns)
            yield Row(place, fields)
    except csv.Error as error:
        raise QtrainError(f'{file.name}, line {line}: {error}; write a quote inside quoted text as ""') from error
    stray_quotes.finish()


def _with_chat_pair(row: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """A prompt and a completion may be text or lists of messages, and a cell can hold those only as JSON."""
    pair = [name for name in row if columns.meaning(name) in ("prompt", "completion") and _TURNS.match(row[name] or "")]
    if len(pair) < 2:
        return row
    return row | {name: as_list(row[name], name) for name in pair}


def _repeats(cells: list[str], plain_names: list[str]) -> bool:
    """Joined files repeat their header."""
    same = (column_name(cell) == name for cell, name in zip(cells, plain_names, strict=True))
    return len(cells) == len(plain_names) and all(same)


def _find_header(file: TextFile, columns: Columns) -> _Header:
    """The first line that names a layout's columns, and the delimiter with which it does."""
    filled = ((number, line[:_LONGEST_HEADER]) for number, line in enumerate(file.lines(), start=1) if line.strip())
    top = list(itertools.islice(filled, _HEADER_LINES))
    delimiters = "\t,;|" if file.name.lower().endswith(".tsv") else ",;\t|"
    candidates = list(_candidates(top, delimiters, columns))
    if not candidates:
        first = top[0][1].strip()[:80] if top else ""
        raise QtrainError(f"{file.name}: found no header row; the file begins {first!r}. {columns.advice}")
    header = candidates[0]
    wider = next((other for other in candidates if len(columns.layout_of(other.names) or ()) > 1), None)
    # A title may well be the one word "Text". But a line inside quotes is a cell's, whatever it says.
    if header.width == 1 and wider and sum(line.count('"') for number, line in top if number < wider.line) % 2 == 0:
        header = wider

    meanings = list(map(columns.meaning, header.names))
    used = (columns.layout_of(header.names) or ()) + OPTIONAL
    if repeated := [name for name in used if meanings.count(name) > 1]:
        raise QtrainError(f"{file.name}, line {header.line}: two columns are named {repeated[0]}")
    if header.line > top[0][0]:
        logger.info(f"{file.name}: the header is on line {header.line}; what is above it is not used")
    return header


def _candidates(top: list[tuple[int, str]], delimiters: str, columns: Columns) -> Iterator[_Header]:
    widest = dict.fromkeys(delimiters, 0)
    for number, line in top:
        splits = [_Header(number, mark, next(csv.reader([line], delimiter=mark))) for mark in delimiters]
        for split in sorted(splits, key=lambda split: -len(split.names)):
            layout = columns.layout_of(split.names) or ()
            is_one_more_row = 1 < split.width <= widest[split.delimiter]  # whose cell may well say just "text"
            if len(layout) > 1 or (layout and not is_one_more_row):
                yield split
                break
        widest = {split.delimiter: max(split.width, widest[split.delimiter]) for split in splits}
