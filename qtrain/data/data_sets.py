"""Finds the files of a data set's split, in a folder or on the Hub. Importing this imports `datasets`.

Where a function gives None, the data set is one for `datasets` itself to read, such as Parquet that a card lists.
"""

import contextlib
import json
import logging
import re
from pathlib import Path
from urllib.parse import quote

import datasets
import filelock
import yaml
from huggingface_hub import dataset_info, hf_hub_download, metadata_load
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import httpx

from qtrain.data.files import DataFile, data_files_in, holds_data, kind_of_file
from qtrain.data.splits import TRAIN, names_splits, sort_into_splits
from qtrain.data.values import listed
from qtrain.durable import write_json
from qtrain.errors import QtrainError, first_line

logger = logging.getLogger(__name__)

_CARD = "README.md"
_TEXT_BUILDERS = ("csv", "json", "text")  # these guess types or cut at lines, so their files get our readers
_ON_THE_HUB = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>\w{40})/(?P<name>.+)")

Splits = dict[str, list[str]]  # the paths or addresses of each one's files


def folder_files(folder: Path, subset: str | None, split: str) -> list[DataFile] | None:
    if names := _unlisted_files(folder, subset):
        chosen = _chosen(sort_into_splits(names), split)
        logger.info(f"{folder}: {len(chosen):,} of its {len(names):,} files are the {split} split: {listed(chosen)}")
        return [DataFile(str(folder / name), folder / name) for name in chosen]
    builder = datasets.load_dataset_builder(str(folder), subset)
    return list(map(_fetch, _chosen(_splits_of(builder), split))) if builder.name in _TEXT_BUILDERS else None


def paths_in_split(folder: Path, subset: str | None, split: str) -> list[Path]:
    """Whoever reads them. There are none if the folder is at fault, which reading it will report."""
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError, datasets.exceptions.DatasetsError):
        if names := _unlisted_files(folder, subset):
            return [folder / name for name in _chosen(sort_into_splits(names), split)]
        return list(map(Path, _chosen(_splits_of(datasets.load_dataset_builder(str(folder), subset)), split)))
    return []


def _unlisted_files(folder: Path, subset: str | None) -> list[str]:
    """Where no card says which to read."""
    return data_files_in(folder) if subset in (None, "default") and not _lists_files(folder / _CARD) else []


def has_splits(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # which reading it will report
        return _lists_files(folder / _CARD) or names_splits(data_files_in(folder))
    return True


def hub_files(repository: str, subset: str | None, split: str) -> list[DataFile] | None:
    """The Hub's cache keeps the files, but `datasets` can tell which are a split's only online. So that is noted."""
    note = Path(datasets.config.HF_DATASETS_CACHE, "qtrain", quote(f"{repository} {subset} {split}.json", safe=""))
    known = json.loads(note.read_bytes()) if note.is_file() else None
    try:
        info = dataset_info(repository)
    except (OSError, httpx.HTTPError) as error:
        if known:
            logger.info(f"{repository}: reading the cached copy, since the Hub did not answer: {first_line(error)}")
            return list(map(_fetch, known["files"]))
        if datasets.load_dataset_builder(repository, subset).name == "cache":
            return None
        raise
    if known and known["commit"] == info.sha:
        return list(map(_fetch, known["files"]))

    if (splits := _hub_splits(repository, subset, str(info.sha), [f.rfilename for f in info.siblings or ()])) is None:
        return None
    files = list(map(_fetch, addresses := _chosen(splits, split)))
    with filelock.FileLock(f"{note}.lock"):  # every rank comes here
        write_json(note, {"commit": info.sha, "files": addresses})
    return files


def _hub_splits(repository: str, subset: str | None, commit: str, names: list[str]) -> Splits | None:
    """As the Hub shows them, unless a mere word in some names has put the files of the others in no split."""
    builder = datasets.load_dataset_builder(repository, subset)
    if builder.name == "cache":  # its rows have been through the guessing of types
        raise QtrainError("the Hub failed to list its files; try again")
    splits, root = _splits_of(builder), f"hf://datasets/{repository}@{commit}/"
    if _CARD not in names or not _lists_files(_fetch(root + _CARD).path):
        taken = {address for addresses in splits.values() for address in addresses}
        kinds = set(map(kind_of_file, taken))
        alike = sorted(name for name in names if holds_data(name) and kind_of_file(name) in kinds)
        if len(alike) > len(taken) and not names_splits(alike):
            return {TRAIN: [root + name for name in alike]}
    return splits if builder.name in _TEXT_BUILDERS else None


def _lists_files(card: Path) -> bool:
    return card.is_file() and "configs" in (metadata_load(card) or {})


def _splits_of(builder: datasets.DatasetBuilder) -> Splits:
    return {str(split): list(map(str, files)) for split, files in builder.config.data_files.items()}


def _chosen(splits: Splits, split: str) -> list[str]:
    if split not in splits:
        raise QtrainError(f"it has no split {split!r}, only {', '.join(splits)}")
    return splits[split]


def _fetch(address: str) -> DataFile:
    """A file at a known commit comes from the cache with no request."""
    if not (found := _ON_THE_HUB.fullmatch(address)):
        return DataFile(address, Path(datasets.DownloadManager().download(address)))
    repository, commit, name = found.groups()
    try:
        return DataFile(
            f"{repository}/{name}", Path(hf_hub_download(repository, name, repo_type="dataset", revision=commit))
        )
    except LocalEntryNotFoundError as error:
        raise QtrainError(
            f"{name} is not cached, and fetching it failed: {first_line(error.__cause__ or error)}"
        ) from error
