"""Files and folders that take their names only when they are whole and on disk, and that have one writer."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from qtrain.errors import QtrainError, writing

PARTIAL = ".partial"
LOCK_FILE = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be. The system frees the lock of a process that dies."""
    lock = filelock.FileLock(folder / LOCK_FILE)
    new = [path for path in (folder, *folder.parents) if not path.exists()]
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
    if any(path.name not in (target.name, LOCK_FILE) for path in workspace.glob("*")):
        raise QtrainError(f"{workspace} is in the way, and is not qtrain's to delete; move it")
    with locked(workspace), writing(folder):
        try:
            shutil.rmtree(staging := workspace / target.name, ignore_errors=True)
            staging.mkdir()
            yield staging
            rename_folder(staging, target)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


def rename_folder(whole: Path, target: Path) -> None:
    usual_mode = whole.stat().st_mode & 0o666  # a new folder's mode shows the umask
    for path in whole.rglob("*"):
        if path.is_file():
            _set_mode(path, usual_mode)
        sync(path)
    _rename(whole, target)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield an empty file to write, which then becomes `path`."""
    staging = _partial(path)
    try:
        staging.unlink(missing_ok=True)
        staging.touch()
        usual_mode = staging.stat().st_mode & 0o666
        yield staging
        _set_mode(staging, usual_mode)
        _rename(staging, path)
    finally:
        staging.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | Path) -> None:
    """`content` may be a file to copy."""
    with writing(path), staged_file(path) as staging:
        if isinstance(content, Path):
            shutil.copyfile(content, staging)
        else:
            staging.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    write_file(path, f"{json.dumps(content, indent=2)}\n".encode())


def require_writable_file(path: Path) -> None:
    """To be asked before the work whose result it is to hold."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _partial(path).touch()
    _partial(path).unlink()


def remove_folder(folder: Path) -> None:
    """It loses its name first, so that what a crash leaves of it is never taken for the whole."""
    shutil.rmtree(folder.replace(_partial(folder)))


def keep_a_copy(path: Path, label: str) -> Path:
    """As README.edited-1.md, with the first number that is free."""
    names = (path.with_stem(f"{path.stem}.{label}-{number}") for number in itertools.count(1))
    write_file(copy := next(name for name in names if not name.exists()), path)
    return copy


def sync(path: Path) -> None:
    """A new name is on disk only once its folder has been synced."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rename(staging: Path, target: Path) -> None:
    sync(staging)
    staging.replace(target)
    sync(target.parent)


def _set_mode(path: Path, mode: int) -> None:
    """safetensors makes files that only their owner can read, whatever the umask."""
    with suppress(OSError):  # FAT and mounted buckets have no modes to set
        path.chmod(mode)


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)
