"""Streams rows from files and from the Hub. Text is never taken for a number, a date or a missing value."""

import itertools
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from qtrain.errors import QtrainError, one_line
from qtrain.training.data.arrow import read_arrow_dataset, read_parquet
from qtrain.training.data.columns import USUAL_COLUMNS, Columns
from qtrain.training.data.json_files import read_json, read_json_lines
from qtrain.training.data.rows import Row
from qtrain.training.data.tables import read_table
from qtrain.training.data.text_files import TextFile, read_document
from qtrain.training.data.values import listed

logger = logging.getLogger(__name__)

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
_NO_DATA = re.compile(r"(^|/)(\.|readme|licen[cs]e|dataset_info)", re.IGNORECASE)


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
        return read_parquet(path)
    return _TEXT_READERS[suffix](TextFile(path, encoding, str(path)), columns)


def may_have_splits(source: str) -> bool:
    path = Path(source).expanduser()
    return not (path.is_file() or _holds_one_saved_dataset(path))


def may_have_subsets(source: str) -> bool:
    return may_have_splits(source) and not _holds_saved_splits(Path(source).expanduser())


def _holds_saved_splits(folder: Path) -> bool:
    """As `save_to_disk` writes them."""
    return (folder / "dataset_dict.json").exists()


def _holds_one_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").exists() and (folder / "dataset_info.json").exists()


def _read_dataset(name: str, encoding: str, subset: str | None, split: str, columns: Columns) -> Iterator[Row]:
    import datasets  # slow to import, and local files do not need it

    try:
        if _holds_saved_splits(Path(name)):
            return read_arrow_dataset(name, datasets.load_from_disk(Path(name, split)))
        if _holds_one_saved_dataset(Path(name)):
            return read_arrow_dataset(name, datasets.load_from_disk(name))
        builder = datasets.load_dataset_builder(name, subset)
        if Path(name).is_dir() and len(builder.builder_configs) < 2:  # other subsets have files of their own
            _warn_of_files_in_no_split(Path(name), builder.config.data_files)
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
    return read_arrow_dataset(name, dataset)


def _warn_of_files_in_no_split(folder: Path, splits: dict[str, list[str]]) -> None:
    """`datasets` goes by their names, and takes only the commonest type."""
    taken = {Path(file).resolve() for files in splits.values() for file in files}
    found = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.resolve() not in taken)
    if left := [path for path in found if path.suffix.lower() in _SUFFIXES and not _NO_DATA.search(path.as_posix())]:
        logger.warning(
            f"{folder}: these are in no split, so they are not read: {listed(left)}. A split's files must be of one "
            "type, and lie in a folder of its name, such as train"
        )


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
