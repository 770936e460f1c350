"""Streams rows from files and from the Hub. Text is never taken for a number, a date or a missing value."""

import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from qtrain.errors import QtrainError, one_line
from qtrain.training.data import limits
from qtrain.training.data.columns import USUAL_COLUMNS, Columns, column_name
from qtrain.training.data.json_files import read_json, read_json_lines
from qtrain.training.data.rows import Row
from qtrain.training.data.tables import read_table
from qtrain.training.data.text_files import TextFile, read_document

_TextReader = Callable[[TextFile, Columns], Iterator[Row]]
_TEXT_READERS: dict[str, _TextReader] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": read_document,
    ".md": read_document,
}
_SUFFIXES = (*_TEXT_READERS, ".parquet")
_NARROW_FLOATS = {pyarrow.float16(): np.float16, pyarrow.float32(): np.float32}
_PARQUET_ROWS = 64  # decoded at once
_BYTES_PER_CHARACTER = 4  # at most


def read_rows(
    source: str,
    encoding: str = "utf-8-sig",
    subset: str | None = None,
    split: str = "train",
    columns: Columns = USUAL_COLUMNS,
) -> Iterator[Row]:
    """`source` is a file, a folder that `datasets` can load, or a data set on the Hub."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    may_be_on_the_hub = suffix not in _SUFFIXES and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    if path.is_dir() or (not path.exists() and may_be_on_the_hub):
        return _read_dataset(str(path), encoding, subset, split, columns)
    if not path.exists():
        raise QtrainError(f"{source}: there is no such file")
    if suffix not in _SUFFIXES:
        raise QtrainError(f"{source}: the name must end in one of {', '.join(_SUFFIXES)}")
    if suffix == ".parquet":
        return _from_arrow(str(path), _read_parquet(path))
    return _TEXT_READERS[suffix](TextFile(path, encoding, str(path)), columns)


def _read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    try:
        # By default, each row group's columns are read whole.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            first = 1
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if group.total_byte_size > max(group.num_rows, 1) * limits.ROW_CHARACTERS * _BYTES_PER_CHARACTER:
                    raise QtrainError(f"{path}, row {first} or one in its group: {limits.TOO_LONG}")
                for batch in file.iter_batches(_PARQUET_ROWS, row_groups=[index], use_threads=False):
                    yield from _with_short_floats(batch.to_pylist(), batch.schema)
                first += group.num_rows
    except (pyarrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise QtrainError(f"{path}: not a readable Parquet file: {one_line(error)}") from error


def _read_dataset(name: str, encoding: str, subset: str | None, split: str, columns: Columns) -> Iterator[Row]:
    import datasets  # slow to import, and local files do not need it

    try:
        if Path(name, "dataset_dict.json").exists():  # as `save_to_disk` writes splits, or else one data set
            return _from_dataset(name, datasets.load_from_disk(Path(name, split)))
        if Path(name, "state.json").exists() and Path(name, "dataset_info.json").exists():
            return _from_dataset(name, datasets.load_from_disk(name))
        builder = datasets.load_dataset_builder(name, subset)
        if builder.name in ("csv", "json", "text"):  # these guess types or cut at lines, so read their files as others
            files = {str(key): list(map(str, value)) for key, value in builder.config.data_files.items()}
            if split not in files:
                raise ValueError(f"it has no split {split!r}, only {', '.join(files)}")
            paths = datasets.DownloadManager().download(files[split])
            return itertools.chain.from_iterable(
                _unpack_and_read(*file, encoding, columns) for file in zip(files[split], paths, strict=True)
            )
        dataset = datasets.load_dataset(name, subset, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise QtrainError(f"{name}: not a file, and loading it as a data set failed: {one_line(error)}") from error
    return _from_dataset(name, dataset)


def _unpack_and_read(name: str, path: str, encoding: str, columns: Columns) -> Iterator[Row]:
    from datasets import DownloadConfig, DownloadManager

    with tempfile.TemporaryDirectory() as scratch:  # its own cache goes by the path, and would miss an edit
        unpacked = DownloadManager(download_config=DownloadConfig(cache_dir=scratch)).extract(path)
        for reader, member, label in _text_files(name, Path(unpacked)):
            yield from reader(TextFile(member, encoding, label), columns)


def _text_files(name: str, unpacked: Path) -> list[tuple[_TextReader, Path, str]]:
    """An archive has become a folder, and a compressed file is known by its name's inner suffix."""
    if unpacked.is_dir():
        members = [(_TEXT_READERS.get(path.suffix.lower()), path) for path in sorted(unpacked.rglob("[!.]*"))]
        found = [(reader, path, f"{name}/{path.relative_to(unpacked)}") for reader, path in members if reader]
        found = [file for file in found if file[0] is not read_document] or found  # text beside rows is a README
    else:
        found = [(_TEXT_READERS[end], unpacked, name) for end in Path(name.lower()).suffixes if end in _TEXT_READERS]
        found = found[-1:]
    if not found:
        raise QtrainError(f"{name}: only {', '.join(_TEXT_READERS)} files are read, and archives of them")
    return found


def _from_dataset(name: str, dataset: Any) -> Iterator[Row]:
    return _from_arrow(name, _with_short_floats(dataset, dataset.data.schema))


def _with_short_floats(rows: Iterable[dict[str, Any]], schema: pyarrow.Schema) -> Iterator[dict[str, Any]]:
    """A float32 that was typed as 0.1 would otherwise print as 0.10000000149011612."""
    kinds = {field.name: _NARROW_FLOATS[field.type] for field in schema if field.type in _NARROW_FLOATS}
    for row in rows:
        yield row | {name: float(str(kind(row[name]))) for name, kind in kinds.items() if row[name] is not None}


def _from_arrow(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for number, fields in enumerate(rows, start=1):
        yield Row(f"{name}, row {number}", {column: _without_filler(value) for column, value in fields.items()})


def _without_filler(value: Any, depth: int = 0) -> Any:
    """Arrow gives an object every key that any object in its column has, with None for those that it lacks. A turn, at
    depth 1, keeps them: it may have None for its content."""
    if isinstance(value, list):
        return [_without_filler(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    is_turn = depth == 1 and not {"role", "from"}.isdisjoint(map(column_name, value))
    return {key: _without_filler(item, depth + 1) for key, item in value.items() if item is not None or is_turn}
