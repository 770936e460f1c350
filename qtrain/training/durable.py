"""Files and folders that take their names only when they are whole and on disk, and that have one writer."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from qtrain.errors import QtrainError, writing

PARTIAL = ".partial"
LOCK_FILE = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be. The system frees the lock of a process that dies."""
    lock, new = filelock.FileLock(folder / LOCK_FILE), [path for path in (folder, *folder.parents) if not path.exists()]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in new:
            sync(path.parent)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise QtrainError(f"another process is writing {folder}; stop it, or choose another output_dir") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill, which then becomes `folder`."""
    target = folder.resolve()
    workspace = _partial(target)
    with locked(workspace), writing(folder):
        try:
            shutil.rmtree(staging := workspace / target.name, ignore_errors=True)
            staging.mkdir()
            yield staging
            for path in (*staging.rglob("*"), staging):
                sync(path)
            staging.replace(target)
            sync(target.parent)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


def write_file(path: Path, content: bytes | Path) -> None:
    """`content` may be a file to copy."""
    staging = _partial(path)
    with writing(path):
        try:
            if isinstance(content, Path):
                shutil.copyfile(content, staging)
            else:
                staging.write_bytes(content)
            sync(staging)
            staging.replace(path)
            sync(path.parent)
        finally:
            staging.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    """It loses its name first, so that what a crash leaves of it is never taken for the whole."""
    shutil.rmtree(folder.replace(_partial(folder)))


def keep_a_copy(path: Path, label: str) -> Path:
    """As README.edited-1.md, with the first number that is free."""
    names = (path.with_stem(f"{path.stem}.{label}-{number}") for number in itertools.count(1))
    write_file(copy := next(name for name in names if not name.exists()), path)
    return copy


def digest(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def sync(path: Path) -> None:
    """A new name is on disk only once its folder has been synced."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)
