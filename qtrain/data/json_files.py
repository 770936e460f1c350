"""Reads JSON Lines, and JSON files of any size.

Python's decoder parses each row, and `_Cursor` only steps from one to the next. ijson would stream too, but it turns
half a character into "?", respells numbers, and refuses the NaN that pandas writes.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from qtrain.data import limits
from qtrain.data.columns import Columns
from qtrain.data.rows import Row
from qtrain.data.text_files import PIECE, TextFile
from qtrain.data.values import JSON, listed
from qtrain.errors import QtrainError, located

_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_LONGEST_WORD = 16  # a fault this near the end of what has been read may be a number or an escape, cut short


class _TooLongError(QtrainError):
    pass


def read_json_lines(file: TextFile, columns: Columns) -> Iterator[Row]:
    with file.open(f"{file.name}: ") as stream:
        is_one_list = _Cursor(stream, file.name).peek() == "["
    if is_one_list:
        yield from read_json(file, columns)
        return
    for number, line in enumerate(file.lines(), start=1):
        if text := line.lstrip("\ufeff").rstrip():
            place = f"{file.name}, line {number}"
            with located(place):
                fields = _parse_line(text)
            yield Row(place, fields)


def read_json(file: TextFile, columns: Columns) -> Iterator[Row]:
    """`datasets` and pandas write JSON Lines under this suffix too, so one value may follow another."""
    with file.open(f"{file.name}: ") as stream:
        rows = _held_rows if _holds_the_rows(_Cursor(stream, file.name), columns) else _rows
        stream.seek(0)
        for number, (line, fields) in enumerate(rows(_Cursor(stream, file.name)), start=1):
            yield Row(f"{file.name}, row {number} (line {line})", fields)


def _parse_line(text: str) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        hint = "; if rows span several lines, name the file .json" if text.strip() == "{" else ""
        raise QtrainError(f"not valid JSON at column {error.colno} ({error.msg}){hint}") from error
    except RecursionError as error:
        raise QtrainError(limits.TOO_DEEP) from error


class _Cursor:
    """A place in a JSON text, of which little more than the next value is in memory."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._at = "", 0
        self.line, self._column = 1, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self.line}"

    def peek(self) -> str:
        """The next character that is not blank; nothing at the end."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, *allowed: str) -> str:
        if (character := self.peek()) not in allowed:
            raise self._invalid(f"Expecting {' or '.join(map(repr, allowed))}")
        self._move_to(self._at + 1)
        return character

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = JSON.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._read_past(len(self._text) if error.msg.startswith("Unterminated") else error.pos):
                    self._move_to(error.pos)
                    raise self._invalid(error.msg) from error
            except RecursionError as error:
                raise QtrainError(f"{self.place}: {limits.TOO_DEEP}") from error
            except QtrainError as error:
                raise QtrainError(f"{self.place}: {error}") from error
            else:
                if not self._read_past(end):
                    self._move_to(end)
                    return value

    def items(self, opener: str, closer: str) -> Iterator[int]:
        """Stops before each item of a list or an object, for the caller to read, and gives its line."""
        self.take(opener)
        if self.peek() == closer:
            self.take(closer)
            return
        while True:
            self.peek()
            yield self.line
            if self.take(",", closer) == closer:
                return

    def names(self) -> Iterator[str]:
        """Stops before each value of an object, for the caller to read."""
        for _ in self.items("{", "}"):
            if self.peek() != '"':
                raise self._invalid("Expecting property name enclosed in double quotes")
            name = self.value()
            self.take(":")
            yield name

    def _read_past(self, reached: int) -> bool:
        """Whether the decoder stopped for want of text, and there is now more."""
        if reached - self._at > limits.ROW_CHARACTERS:
            raise _TooLongError(f"{self.place}: {limits.TOO_LONG}")
        return reached + _LONGEST_WORD > len(self._text) and self._read_more()

    def _read_more(self) -> bool:
        held = len(self._text) - self._at  # doubling it keeps the retries linear
        if more := self._stream.read(max(PIECE, min(held, limits.ROW_CHARACTERS - held))):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        if newlines := self._text.count("\n", self._at, position):
            self.line, self._column = self.line + newlines, position - self._text.rindex("\n", self._at, position)
        else:
            self._column += position - self._at
        self._at = position

    def _invalid(self, reason: str) -> QtrainError:
        return QtrainError(f"{self.place}: not valid JSON at column {self._column} ({reason})")


def _rows(cursor: _Cursor) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it begins."""
    while opener := cursor.peek():
        for line in cursor.items("[", "]") if opener == "[" else [cursor.line]:
            yield line, cursor.value()


def _holds_the_rows(cursor: _Cursor, columns: Columns) -> bool:
    """Whether the file is one object with the list of rows inside, as in {"version": 1, "data": [...]}."""
    if cursor.peek() != "{":
        return False
    try:
        content = cursor.value()
    except _TooLongError:
        for name in cursor.names():
            if columns.layout_of([name]) is None and cursor.peek() == "[":
                return True
            cursor.value()
        raise
    has_list = any(isinstance(value, list) for value in content.values())
    return has_list and columns.layout_of(content) is None and not cursor.peek()


def _held_rows(cursor: _Cursor) -> Iterator[tuple[int, Any]]:
    found = None
    for name in cursor.names():
        if cursor.peek() != "[":
            cursor.value()
        elif found is None:
            found = name
            yield from ((line, cursor.value()) for line in cursor.items("[", "]"))
        else:
            raise QtrainError(
                f"{cursor.place}: several lists ({listed([found, name])}); put the rows in a file of their own"
            )
    yield from _rows(cursor)
