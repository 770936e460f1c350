"""Reads rows from files and from the Hub. Text is never taken for a number, a date or a missing value."""

import csv
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow
import pyarrow.parquet

from qtrain.errors import QtrainError
from qtrain.training.data.rows import EXPECTED_COLUMNS, column_name, layout_of

logger = logging.getLogger(__name__)

_ROWS_ABOVE_HEADER = 20
_LARGEST_CELL = 2**31 - 1  # the csv module's own limit is 128 KiB, less than a long document


class Row(NamedTuple):
    place: str
    fields: Any


class _Number(float):
    """A JSON number that prints as it was typed: an answer of 1.50 is not 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def read_rows(
    source: str, encoding: str = "utf-8-sig", subset: str | None = None, split: str = "train"
) -> Iterator[Row]:
    """`source` is a file, a folder that `datasets` can load, or a data set on the Hub."""
    path = Path(source).expanduser()
    reader = _READERS.get(path.suffix.lower())
    if path.is_dir() or (not path.exists() and reader is None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)):
        rows = _read_dataset(str(path), encoding, subset, split)
    elif not path.exists():
        raise QtrainError(f"{source}: there is no such file")
    elif reader is None:
        raise QtrainError(f"{source}: the name must end in one of {', '.join(_READERS)}")
    else:
        rows = reader(path, encoding)
    try:
        yield from rows
    except UnicodeError as error:
        raise QtrainError(
            f"{source}: not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1252 or --encoding utf-16"
        ) from error


def _read_text(path: Path, encoding: str) -> Iterator[Row]:
    text = path.read_text(encoding)
    if "\0" in text:
        raise QtrainError(f"{path}: holds NUL characters, as UTF-16 text does; if so, pass --encoding utf-16-le")
    yield Row(str(path), {"text": text.rstrip()})  # editors differ on how a file ends


def _read_json_lines(path: Path, encoding: str) -> Iterator[Row]:
    # Iterating over a file splits at newlines only; str.splitlines would also split at U+2028 inside a string.
    with path.open(encoding=encoding) as lines:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                yield Row(f"{path}, line {number}", _parse_json(line.rstrip("\n"), path, number))


def _read_json(path: Path, encoding: str) -> Iterator[Row]:
    text = path.read_text(encoding)
    if re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", text):  # `datasets` and pandas write JSON Lines under this suffix
        yield from _read_json_lines(path, encoding)
        return
    content = _parse_json(text, path, 1)
    if isinstance(content, dict) and layout_of(content) is None:
        lists = [value for value in content.values() if isinstance(value, list)]
        if len(lists) > 1:
            raise QtrainError(
                f"{path}: holds several lists ({', '.join(content)}); put the rows in a file of their own"
            )
        content = lists[0] if lists else content
    for number, fields in enumerate(content if isinstance(content, list) else [content], start=1):
        yield Row(f"{path}, row {number}", fields)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, parse_float=_Number, strict=False)
    except json.JSONDecodeError as error:
        hint = "; if rows span several lines, name the file .json" if text.strip() in ("[", "{") else ""
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise QtrainError(f"{place}: not valid JSON at column {error.colno} ({error.msg}){hint}") from error
    except RecursionError as error:
        raise QtrainError(f"{path}, line {first_line}: the JSON is nested too deeply") from error


def _read_table(path: Path, encoding: str) -> Iterator[Row]:
    csv.field_size_limit(_LARGEST_CELL)
    with path.open(encoding=encoding) as lines:
        top = list(itertools.islice(lines, _ROWS_ABOVE_HEADER))
        header_line, delimiter, header = _find_header(top, path)
        body = itertools.chain(top[header_line:], lines)
        # A space after each delimiter is the file's style only if the header has it too; otherwise it is text.
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        line = header_line + 1
        try:
            for cells in reader:
                place, line = f"{path}, line {line}", header_line + reader.line_num + 1
                if not any(cell.strip() for cell in cells) or cells == header:  # joined files repeat their header
                    continue
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise QtrainError(
                        f"{place}: {len(cells)} cells under {len(header)} columns; "
                        f"put quotes around text that contains {delimiter!r}"
                    )
                yield Row(place, dict(itertools.zip_longest(header, cells[: len(header)])))
        except csv.Error as error:
            raise QtrainError(f'{path}, line {line}: {error}; write a quote inside quoted text as ""') from error


def _find_header(top: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line that names a layout's columns, and the delimiter with which it does."""
    for number, line in enumerate(top, start=1):
        splits = {delimiter: next(csv.reader([line], delimiter=delimiter), []) for delimiter in ",;\t|"}
        for delimiter, header in sorted(splits.items(), key=lambda split: -len(split[1])):
            layout = layout_of(header)
            if layout and not (len(layout) == 1 and _continues_a_table(top[:number], delimiter)):
                names = [column_name(name) for name in header]
                if repeated := [name for name in layout if names.count(name) > 1]:
                    raise QtrainError(f"{path}, line {number}: two columns are named {repeated[0]}")
                if number > 1:
                    logger.info(f"{path}: the header is on line {number}; what is above it is not used")
                return number, delimiter, header
    first = top[0].strip()[:80] if top else ""
    raise QtrainError(f"{path}: found no header row; the file begins {first!r}. {EXPECTED_COLUMNS}")


def _continues_a_table(lines: list[str], delimiter: str) -> bool:
    """Whether the last line is one more row under an earlier header: a cell may well say just "text"."""
    *above, last = (sum(map(bool, next(csv.reader([line], delimiter=delimiter), []))) for line in lines)
    return last > 1 and any(width >= last for width in above)


def _read_parquet(path: Path, encoding: str) -> Iterator[Row]:
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, fields in enumerate(itertools.chain.from_iterable(b.to_pylist() for b in batches), start=1):
            yield Row(f"{path}, row {number}", fields)
    except pyarrow.ArrowException as error:
        raise QtrainError(f"{path}: not a readable Parquet file: {error}") from error


def _read_dataset(name: str, encoding: str, subset: str | None, split: str) -> Iterator[Row]:
    import datasets  # slow to import, and local files do not need it

    try:
        builder = datasets.load_dataset_builder(name, subset)
        if builder.name in ("csv", "json"):  # these builders guess types, so read their files as any other
            files = {str(key): value for key, value in builder.config.data_files.items()}
            if split not in files:
                raise ValueError(f"it has no split {split!r}, only {', '.join(files)}")
            paths = datasets.DownloadManager().download(list(map(str, files[split])))
            suffixes = [Path(str(file)).suffix.lower() for file in files[split]]
            if all(suffix in _READERS for suffix in suffixes):
                parts = [_READERS[suffix](Path(path), encoding) for suffix, path in zip(suffixes, paths, strict=True)]
                return itertools.chain.from_iterable(parts)
        dataset = datasets.load_dataset(name, subset, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        reason = " ".join(str(error).split())
        raise QtrainError(f"{name}: not a file, and loading it as a data set failed: {reason}") from error
    return (Row(f"{name}, row {number}", fields) for number, fields in enumerate(dataset, start=1))


_READERS: dict[str, Callable[[Path, str], Iterator[Row]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
    ".txt": _read_text,
    ".md": _read_text,
}
