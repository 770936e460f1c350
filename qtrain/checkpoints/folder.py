"""A checkpoint's files, in a local folder or on the Hub."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files
from transformers.utils import cached_file

from qtrain.errors import QtrainError

_LARGEST_JSON = 100_000_000  # bytes


def expand_home(source: str | os.PathLike[str]) -> str:
    return str(Path(source).expanduser()) if str(source).startswith("~") else os.fspath(source)


class Folder:
    """Files are fetched by name, as they are needed: repositories often hold the weights in several forms."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = expand_home(source)
        if Path(self.source).is_file():
            raise QtrainError("this is a file; give the checkpoint's folder, which holds config.json")

    def find(self, name: str) -> Path | None:
        """Links are followed, since the Hub's cache is made of them."""
        if Path(name).anchor or ".." in Path(name).parts:
            raise QtrainError(f"the checkpoint names the file {name!r}, which is outside its folder")
        if Path(self.source).is_dir():
            path = Path(self.source, name)
            return path if os.path.isfile(path) else None  # noqa: PTH113 (Path raises for an overlong name)
        try:
            found = cached_file(self.source, name, _raise_exceptions_for_missing_entries=False)
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise QtrainError(f"there is no such folder, and fetching it from the Hub failed: {reason}") from error
        return Path(found) if found else None

    def names(self) -> list[str]:
        if Path(self.source).is_dir():
            return sorted(path.name for path in Path(self.source).iterdir())
        try:
            return sorted(list_repo_files(self.source))
        except OSError as error:
            raise QtrainError(f"listing its files on the Hub failed: {str(error).splitlines()[0]}") from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        if (size := path.stat().st_size) > _LARGEST_JSON:
            raise QtrainError(f"{name} has {size:,} bytes, and the limit is {_LARGEST_JSON:,}")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise QtrainError(f"{name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise QtrainError(f"{name} must hold a JSON object")
        return content
