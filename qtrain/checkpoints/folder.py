"""A checkpoint's files, in a local folder or on the Hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import httpx

from qtrain.errors import QtrainError, first_line

CONFIG_FILES = ("config.json", "adapter_config.json")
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
        with _asking_the_hub():
            try:
                return Path(hf_hub_download(self.source, name))
            except RemoteEntryNotFoundError:
                return None
            except LocalEntryNotFoundError:  # offline, what the cache has of a repository is all that it has
                if any(isinstance(try_to_load_from_cache(self.source, config), str) for config in CONFIG_FILES):
                    return None
                raise

    def names(self) -> list[str]:
        if Path(self.source).is_dir():
            return sorted(path.name for path in Path(self.source).iterdir())
        with _asking_the_hub():
            return sorted(list_repo_files(self.source))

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


@contextmanager
def _asking_the_hub() -> Iterator[None]:
    try:
        yield
    except HFValidationError as error:  # no repository could have that name
        raise QtrainError("there is no such folder") from error
    except GatedRepoError as error:
        raise QtrainError("it is gated; ask for access on its Hub page, then run `hf auth login`") from error
    except RepositoryNotFoundError as error:
        raise QtrainError("there is no such folder or Hub repository; if private, run `hf auth login`") from error
    except (LocalEntryNotFoundError, ConnectionError, httpx.HTTPError) as error:
        reason = first_line(error.__cause__ or error)
        raise QtrainError(f"there is no such folder, and fetching it from the Hub failed: {reason}") from error
