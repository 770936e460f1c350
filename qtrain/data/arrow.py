"""Reads Parquet files and `datasets`' tables, and undoes what Arrow's fixed types did to their values."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from qtrain.data import limits
from qtrain.data.columns import column_name
from qtrain.data.rows import Row
from qtrain.errors import QtrainError, one_line

_NARROW_FLOATS = {pyarrow.float16(): np.float16, pyarrow.float32(): np.float32}
_ARROW_FILE = b"ARROW1"  # begins a file, but not a stream, which is what `datasets` writes
_PARQUET_ROWS = 64  # decoded at once
_BYTES_PER_CHARACTER = 4  # at most


def read_parquet(path: Path) -> Iterator[Row]:
    return _from_arrow(str(path), _parquet_rows(str(path), path))


def read_arrow_dataset(name: str, dataset: Any) -> Iterator[Row]:
    return _from_arrow(name, _with_short_floats(dataset.with_format(None), dataset.data.schema))


def read_arrow_file(name: str, path: Path, is_parquet: bool) -> Iterator[Row]:
    """One of a data set's, so it may have `datasets`' own types of column, such as JSON, to decode."""
    import datasets  # slow to import, and single files do not need it

    try:
        if is_parquet:
            features = datasets.Features.from_arrow_schema(pyarrow.parquet.read_schema(path))
            return _from_arrow(name, map(features.decode_example, _parquet_rows(name, path)))
        if (mapped := pyarrow.memory_map(str(path))).read_at(len(_ARROW_FILE), 0) == _ARROW_FILE:
            return read_arrow_dataset(name, datasets.Dataset(pyarrow.ipc.open_file(mapped).read_all()))
        return read_arrow_dataset(name, datasets.Dataset.from_file(str(path)))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise QtrainError(f"{name}: not a readable table: {one_line(error)}") from error


def _parquet_rows(name: str, path: Path) -> Iterator[dict[str, Any]]:
    try:
        # By default, each row group's columns are read whole.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            first = 1
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if group.total_byte_size > max(group.num_rows, 1) * limits.ROW_CHARACTERS * _BYTES_PER_CHARACTER:
                    raise QtrainError(f"{name}, row {first} or one in its group: {limits.TOO_LONG}")
                for batch in file.iter_batches(_PARQUET_ROWS, row_groups=[index], use_threads=False):
                    yield from _with_short_floats(batch.to_pylist(), batch.schema)
                first += group.num_rows
    except (pyarrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise QtrainError(f"{name}: not a readable Parquet file: {one_line(error)}") from error


def _with_short_floats(rows: Iterable[dict[str, Any]], schema: pyarrow.Schema) -> Iterator[dict[str, Any]]:
    """A float32 that was typed as 0.1 would otherwise print as 0.10000000149011612."""
    kinds = {field.name: _NARROW_FLOATS[field.type] for field in schema if field.type in _NARROW_FLOATS}
    for row in rows:
        fractions = (name for name in kinds if row[name] is not None and not row[name].is_integer())
        yield row | {name: float(str(kinds[name](row[name]))) for name in fractions}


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
