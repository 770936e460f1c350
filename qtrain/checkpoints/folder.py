"""A checkpoint's files, in a local folder or on the Hub."""

import json
import os
import re
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from qtrain.checkpoints.hub import Repository, open_repository
from qtrain.errors import QtrainError

CONFIG_FILES = ("config.json", "adapter_config.json")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_LARGEST_JSON = 100_000_000  # bytes

# As in the Hub's hf:// paths, a slash in a revision is written %2F, except in the Hub's own refs.
_HUB_REF = r"refs/(?:pr|convert)/[^/]+"
_HUB_SOURCE = re.compile(
    rf"(?P<name>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>{_HUB_REF}|.+?))?(?P<file>/.+\.(?i:gguf))?"
)


def expand_home(source: str | os.PathLike[str]) -> str:
    return str(Path(source).expanduser()) if str(source).startswith("~") else os.fspath(source)


def split_revision(source: str | os.PathLike[str]) -> tuple[str, str | None]:
    """`owner/name@revision` or `owner/name@revision/file.gguf` without its revision, and that revision."""
    if (match := _as_hub_source(source)) and match["revision"]:
        return match["name"] + (match["file"] or ""), unquote(match["revision"])
    return os.fspath(source), None


def at_revision(source: str | os.PathLike[str], revision: str | None) -> str:
    """The inverse of `split_revision`. It replaces a revision that `source` has, and leaves a local path as it is."""
    if revision is None or not (match := _as_hub_source(source)):
        return os.fspath(source)
    written = revision if re.fullmatch(_HUB_REF, revision) else quote(revision, safe="")
    return f"{match['name']}@{written}{match['file'] or ''}"


def _as_hub_source(source: str | os.PathLike[str]) -> re.Match[str] | None:
    return None if os.path.exists(source) else _HUB_SOURCE.fullmatch(os.fspath(source))  # noqa: PTH110 (as in `find`)


class Folder:
    """Files are fetched by name, as they are needed: repositories often hold the weights in several forms."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = expand_home(source)
        if Path(self.source).is_file():
            raise QtrainError("this is a file; give the checkpoint's folder, which holds config.json")

    @cached_property
    def _repository(self) -> Repository | None:
        if Path(self.source).is_dir():
            return None
        name, revision = split_revision(self.source)
        return open_repository(name, revision or "main")

    @property
    def commit(self) -> str | None:
        """That which all of its files come from, if they come from the Hub."""
        return self._repository.commit if self._repository else None

    def find(self, name: str) -> Path | None:
        """Links are followed, since the Hub's cache is made of them."""
        if Path(name).anchor or ".." in Path(name).parts:
            raise QtrainError(f"the checkpoint names the file {name!r}, which is outside its folder")
        if self._repository:
            return self._repository.find(name)
        path = Path(self.source, name)
        return path if os.path.isfile(path) else None  # noqa: PTH113 (Path raises for an overlong name)

    def names(self) -> list[str]:
        if self._repository:
            return self._repository.names()
        return sorted(path.name for path in Path(self.source).iterdir())

    def or_cache(self, witnesses: tuple[str, ...] = WEIGHT_SUFFIXES) -> "Folder":
        """For guesses at a file's name, which a cache that another program filled has no answers to.

        If the Hub is out of reach and a cached name ends in one of `witnesses`, that program got all that it needed,
        and the cache is taken for the whole repository.
        """
        if self._repository and (stand_in := self._repository.stand_in()):
            cache = copy(self)
            cache._repository = stand_in
            if any(name.endswith(witnesses) for name in cache.names()):
                return cache
        return self

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        if (size := path.stat().st_size) > _LARGEST_JSON:
            raise QtrainError(f"{name} has {size:,} bytes, and the limit is {_LARGEST_JSON:,}")
        try:
            content = json.loads(path.read_bytes(), object_hook=_untagged)
        except (ValueError, RecursionError) as error:
            raise QtrainError(f"{name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise QtrainError(f"{name} must hold a JSON object")
        return content


def _untagged(members: dict[str, Any]) -> Any:
    """transformers writes infinity as an object, since JSON has none."""
    is_tagged = len(members) == 1 and members.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(members["__float__"]) if is_tagged else members
