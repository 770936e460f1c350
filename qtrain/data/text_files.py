"""Reads text a bounded piece at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from qtrain.data import limits
from qtrain.data.columns import Columns
from qtrain.data.rows import Document, Row
from qtrain.errors import QtrainError

PIECE = 2**16  # characters


class TextFile:
    """`name` is what messages call it: a file from the Hub lies under a hash."""

    def __init__(self, path: Path, encoding: str, name: str) -> None:
        self.path, self.encoding, self.name = path, encoding, name

    @contextmanager
    def open(self, prefix: str) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding=self.encoding) as file:
                yield file
        except UnicodeError as error:
            near = ""
            if isinstance(error, UnicodeDecodeError):
                near = f" at {ascii(error.object[max(error.start - 20, 0) : error.end + 10])[1:]}"
            raise QtrainError(
                f"{prefix}not {self.encoding.removesuffix('-sig')} text{near}. Save it as UTF-8, or name its "
                "encoding, as in --encoding cp1252 or --encoding utf-16"
            ) from error

    def lines(self) -> Iterator[str]:
        """Split at newlines only: str.splitlines would also split at U+2028 inside a string."""
        with self.open(f"{self.name}: ") as file:
            for number, line in enumerate(iter(partial(file.readline, limits.ROW_CHARACTERS + 2), ""), start=1):
                if len(line) - line.endswith("\n") > limits.ROW_CHARACTERS:
                    raise QtrainError(f"{self.name}, line {number}: {limits.TOO_LONG}")
                yield line


def read_document(file: TextFile, columns: Columns) -> Iterator[Row]:
    yield Row(file.name, Document(_pieces(file)))


def _pieces(file: TextFile) -> Iterator[str]:
    """Without the blank space at the end, on which editors differ. Whoever takes the pieces names the file."""
    blank = ""
    with file.open(prefix="") as stream:
        for piece in iter(partial(stream.read, PIECE), ""):
            if "\0" in piece:
                raise QtrainError("holds NUL characters, as UTF-16 text does; if so, pass --encoding utf-16-le")
            if words := piece.rstrip():
                yield blank + words
                blank = ""
            if len(blank := blank + piece[len(words) :]) > limits.ROW_CHARACTERS:
                raise QtrainError(f"has more than {limits.ROW_CHARACTERS:,} blank characters on end")
