"""Streams rows from files and from the Hub. Text is never taken for a number, a date or a missing value."""

import glob
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import yaml
from huggingface_hub.utils import httpx

from qtrain.data.arrow import read_arrow_dataset, read_parquet
from qtrain.data.columns import USUAL_COLUMNS, Columns
from qtrain.data.files import TEXT_READERS, read_data_file
from qtrain.data.rows import Row
from qtrain.data.text_files import TextFile
from qtrain.data.values import listed
from qtrain.errors import QtrainError, located, one_line

logger = logging.getLogger(__name__)

_SUFFIXES = (*TEXT_READERS, ".parquet")


def read_rows(
    source: str,
    encoding: str = "utf-8-sig",
    subset: str | None = None,
    split: str = "train",
    columns: Columns = USUAL_COLUMNS,
) -> Iterator[Row]:
    """`source` is a file, a glob of files, a folder, or a data set on the Hub."""
    if is_glob(source):
        if not (files := matches(source)):
            raise QtrainError(f"{source}: there is no such file, and none matches it")
        logger.info(f"{source}: reading {listed(files)}")
        return itertools.chain.from_iterable(read_rows(file, encoding, columns=columns) for file in files)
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
    return TEXT_READERS[suffix](TextFile(path, encoding, str(path)), columns)


def is_glob(source: str) -> bool:
    return any(sign in source for sign in "*?[") and not Path(source).expanduser().exists()


def matches(pattern: str) -> list[str]:
    """Files, in the same order on every machine. What a run has written is no data."""
    found = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207 (Path's takes no full pattern)
    return sorted(file for file in found if Path(file).is_file() and not any(map(_is_run, Path(file).parents)))


def _is_run(folder: Path) -> bool:
    return (folder / "settings.yaml").exists() and (folder / "metrics.jsonl").exists()


def files_of(source: str, subset: str | None, split: str) -> set[Path]:
    """The local ones that its rows come from. A saved data set counts as one."""
    paths = [folder := Path(source).expanduser()]
    if is_glob(source):
        paths = list(map(Path, matches(source)))
    elif _holds_saved_splits(folder):
        paths = [folder / split]
    elif folder.is_dir() and may_have_splits(source):
        from qtrain.data.data_sets import paths_in_split

        paths = paths_in_split(folder, subset, split)
    return {path.resolve() for path in paths if path.exists()}


def is_unsplit_folder(source: str) -> bool:
    """Whether nothing in it speaks of splits, so that it can stand for any one."""
    if not ((folder := Path(source).expanduser()).is_dir() and may_have_subsets(source)):
        return False
    from qtrain.data.data_sets import has_splits

    return not has_splits(folder)


def is_same_file(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def may_have_splits(source: str) -> bool:
    path = Path(source).expanduser()
    return not (path.is_file() or is_glob(source) or _holds_one_saved_dataset(path))


def may_have_subsets(source: str) -> bool:
    return may_have_splits(source) and not _holds_saved_splits(Path(source).expanduser())


def _holds_saved_splits(folder: Path) -> bool:
    """As `save_to_disk` writes them."""
    return (folder / "dataset_dict.json").exists()


def _holds_one_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").exists() and (folder / "dataset_info.json").exists()


def _read_dataset(name: str, encoding: str, subset: str | None, split: str, columns: Columns) -> Iterator[Row]:
    import datasets  # slow to import, and single files do not need it

    from qtrain.data.data_sets import folder_files, hub_files

    path = Path(name)
    try:
        with located(name):
            if _holds_saved_splits(path):
                return read_arrow_dataset(name, datasets.load_from_disk(path / split))
            if _holds_one_saved_dataset(path):
                return read_arrow_dataset(name, datasets.load_from_disk(name))
            files = folder_files(path, subset, split) if path.is_dir() else hub_files(name, subset, split)
            if files is None:
                return read_arrow_dataset(name, datasets.load_dataset(name, subset, split=split))
    except QtrainError:
        raise
    except (OSError, ValueError, httpx.HTTPError, yaml.YAMLError, datasets.exceptions.DatasetsError) as error:
        raise QtrainError(f"{name}: not a file, and loading it as a data set failed: {one_line(error)}") from error
    return (row for file in files for row in read_data_file(file, encoding, columns))
