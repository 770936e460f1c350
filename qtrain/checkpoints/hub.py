"""One commit of a Hub repository, read through the client and its cache.

A file is absent only if the Hub has said so, now or in an answer that the cache keeps, or if offline mode leaves
nobody to ask. Any other failure is an error, once the client has given up retrying.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    _CACHED_NO_EXIST,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    list_repo_files,
    resolve_revision,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    RevisionResolutionError,
)
from huggingface_hub.utils import disable_progress_bars, httpx

from qtrain.errors import QtrainError, first_line

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PROBE = "config.json"  # the answer names the commit even where there is no such file
_NO_LISTING = "the list of its files is not in the cache"
_FAILURES = (LocalEntryNotFoundError, RevisionResolutionError, ConnectionError, httpx.HTTPError)

_opened: ContextVar[dict[tuple[str, str], "Repository"]] = ContextVar("opened")


@contextmanager
def pinned_revisions() -> Iterator[None]:
    """Inside, a branch is looked up once, and stays at that commit however often it is opened."""
    token = _opened.set(_opened.get({}))
    try:
        yield
    finally:
        _opened.reset(token)


def open_repository(name: str, revision: str) -> "Repository":
    opened = _opened.get({})
    if (name, revision) not in opened:
        repository = Repository(name, revision)
        opened[name, revision] = opened.setdefault((name, repository.commit), repository)
    return opened[name, revision]


class Repository:
    def __init__(self, name: str, revision: str) -> None:
        self.name, self._revision = name, revision
        self._is_offline = is_offline_mode()
        with _asking_the_hub("there is no such folder"):
            self.commit = self._resolve()

    def find(self, file: str) -> Path | None:
        with _asking_the_hub(f"{file} is not in the cache"):
            if self._listing is not None and file not in self._listing:
                return None
            if (cached := try_to_load_from_cache(self.name, file, revision=self.commit)) is _CACHED_NO_EXIST:
                return None
            if isinstance(cached, str):
                return Path(cached)
            if self._listing is None and self._is_offline and self._snapshot(self.commit):
                return None
            try:
                return Path(hf_hub_download(self.name, file, revision=self.commit))
            except _FAILURES as error:
                if self._listing is None and _is_not_found(error):
                    return None
                raise

    def names(self) -> list[str]:
        """In offline mode, or from a mirror that lists nothing, those in the cache."""
        with _asking_the_hub(_NO_LISTING):
            listing = None if self._is_offline else self._listing or self._ask_for_listing()
            if listing is None:
                snapshot = _download_nothing(self.name, self.commit, local_files_only=True)
                listing = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        return sorted(listing)

    def stand_in(self) -> "Repository | None":
        """This commit as offline mode has it, if neither the Hub nor the cache can say which files there are."""
        with _asking_the_hub(_NO_LISTING):
            if self._listing is not None or not self._snapshot(self.commit) or not self._is_out_of_reach:
                return None
        offline = copy(self)
        offline._is_offline = True
        return offline

    def _resolve(self) -> str:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        if (snapshot := self._snapshot(self._revision)) and self._is_out_of_reach:
            return snapshot.name
        try:  # a download records the branch's commit in the cache, and unlike `resolve_revision` it retries
            return Path(hf_hub_download(self.name, _PROBE, revision=self._revision)).parent.name
        except _FAILURES as error:
            if not _is_not_found(error):
                raise
            is_recorded = isinstance(error, RemoteEntryNotFoundError)
            return resolve_revision(self.name, revision=self._revision, local_files_only=is_recorded).resolved

    @cached_property
    def _is_out_of_reach(self) -> bool:
        """One request with a time limit and no retry, so that a cached model does not wait for the Hub."""
        try:
            get_hf_file_metadata(hf_hub_url(self.name, _PROBE, revision=self._revision))
        except RevisionNotFoundError:
            raise
        except _FAILURES as error:
            return not _is_not_found(error)
        return False

    @cached_property
    def _listing(self) -> list[str] | None:
        """It saves a request for each absent file, but each can be asked for without it."""
        if self._cached_listing() is None and not (self._snapshot(self.commit) and self._is_out_of_reach):
            with suppress(*_FAILURES):
                _download_nothing(self.name, self.commit)  # unlike `list_repo_files`, this caches the list
        return self._cached_listing()

    def _ask_for_listing(self) -> list[str] | None:
        try:
            return list_repo_files(self.name, revision=self.commit)
        except _FAILURES as error:
            if _is_not_found(error):
                return None
            raise

    def _cached_listing(self) -> list[str] | None:
        with suppress(CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(self.name, revision=self.commit)]
        return None

    def _snapshot(self, revision: str) -> Path | None:
        with suppress(LocalEntryNotFoundError):
            return _download_nothing(self.name, revision, local_files_only=True)
        return None


def _download_nothing(name: str, revision: str, local_files_only: bool = False) -> Path:
    """Returns the cache's folder for the revision. The client would warn that no file matches."""
    logger = logging.getLogger(snapshot_download.__module__)
    logger.addFilter(is_error := lambda record: record.levelno >= logging.ERROR)
    try:
        with disable_progress_bars():
            folder = snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=local_files_only)
    finally:
        logger.removeFilter(is_error)
    return Path(folder)


def _is_not_found(error: BaseException) -> bool:
    """A mirror may leave out the header that tells the client what its 404 is about."""
    answer = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
    if isinstance(answer, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    return isinstance(answer, HfHubHTTPError) and answer.response.status_code == HTTPStatus.NOT_FOUND


@contextmanager
def _asking_the_hub(lack: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError as error:  # no repository could have that name
        raise QtrainError("there is no such folder") from error
    except GatedRepoError as error:
        raise QtrainError("it is gated; ask for access on its Hub page, then run `hf auth login`") from error
    except RepositoryNotFoundError as error:
        raise QtrainError("there is no such folder or Hub repository; if private, run `hf auth login`") from error
    except RevisionNotFoundError as error:
        raise QtrainError("the Hub repository has no such branch, tag or commit") from error
    except _FAILURES as error:
        reason = first_line(error.__cause__ or error).rstrip(".")
        advice = "" if is_offline_mode() else ". Try again later, or set HF_HUB_OFFLINE=1 to use the cache alone"
        raise QtrainError(f"{lack}, and fetching it from the Hub failed: {reason}{advice}") from error
