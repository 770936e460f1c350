"""Which files hold data, and the reader for each kind."""

import glob
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from qtrain.data.arrow import read_arrow_file
from qtrain.data.columns import Columns
from qtrain.data.json_files import read_json, read_json_lines
from qtrain.data.rows import Row
from qtrain.data.tables import read_table
from qtrain.data.text_files import TextFile, read_document
from qtrain.data.values import listed
from qtrain.errors import QtrainError

TEXT_READERS: dict[str, Callable[[TextFile, Columns], Iterator[Row]]] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": read_document,
    ".md": read_document,
}
_ARROW = (".parquet", ".arrow")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4")
_READABLE = (*TEXT_READERS, *_ARROW, ".zip")
_UNREADABLE = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".xml", ".feather", ".pkl", ".tar", ".tgz", ".7z", ".rar")
_ABOUT_THE_DATA = re.compile(
    r"""(^|/)(
        \. | ~\$ | __\w+/  # hidden, or a program's own
        | (readme([._-]\w\w)? | licen[cs]e | changelog | notice) \.(md|txt)$
        | (config | dataset_infos? | dataset_dict) \.json$ | dummy_data\.zip$
    )""",
    re.IGNORECASE | re.VERBOSE,
)


class DataFile(NamedTuple):
    name: str  # gives the kind, and is what messages call it: a file from the Hub lies under a hash
    path: Path


def kind_of_file(name: str) -> str:
    """Its suffix, or a compressed file's inner one."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix


def holds_data(name: str) -> bool:
    return kind_of_file(name) in _READABLE and not _ABOUT_THE_DATA.search(name)


def data_files_in(folder: Path) -> list[str]:
    """Their paths within it, at any depth."""
    found = map(Path, glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207 (`rglob` skips linked folders)
    names = sorted(path.as_posix() for path in found if not (folder / path).is_dir())
    data = list(filter(holds_data, names))
    exported = {name.partition(".")[0] for name in data}
    others = (name for name in names if not _ABOUT_THE_DATA.search(name) and name.partition(".")[0] not in exported)
    if data and (unreadable := [name for name in others if kind_of_file(name) in _UNREADABLE]):
        raise QtrainError(
            f"these would be left out: {listed(unreadable)}. Save each as CSV, JSON or text under the same name, move "
            "it away, or name the files to read and not their folder"
        )
    return data


def read_data_file(file: DataFile, encoding: str, columns: Columns) -> Iterator[Row]:
    """A file of a data set, which may be compressed, or an archive of others."""
    from datasets import DownloadConfig, DownloadManager  # slow to import, and single files do not need it

    with tempfile.TemporaryDirectory() as scratch:  # its own cache goes by the path, and would miss an edit
        path = Path(DownloadManager(download_config=DownloadConfig(cache_dir=scratch)).extract(str(file.path)))
        if path.is_dir() and (members := data_files_in(path)):
            for member in members:
                yield from read_data_file(DataFile(f"{file.name}/{member}", path / member), encoding, columns)
        elif (kind := kind_of_file(file.name)) in _ARROW:
            yield from read_arrow_file(file.name, path, is_parquet=kind == ".parquet")
        elif kind in TEXT_READERS:
            yield from TEXT_READERS[kind](TextFile(path, encoding, file.name), columns)
        else:
            raise QtrainError(f"{file.name}: only {', '.join([*TEXT_READERS, *_ARROW])} are read, and archives of them")
