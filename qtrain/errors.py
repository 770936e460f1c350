"""The error for faults that a user can fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# Only their words tell these from a bug: torch raises RuntimeError for all three, and tokenizers a bare Exception.
_NO_DISK = re.compile(r"No space left on device|Dis[kc] quota exceeded|File too large|\d+ requested and \d+ written")
_NO_GPU_MEMORY = re.compile(r"^OutOfMemoryError|CUDA.*out of memory|STATUS_ALLOC_FAILED")
_NO_HOST_MEMORY = re.compile(r"^\w*MemoryError|DefaultCPUAllocator|Cannot allocate memory|std::bad_alloc")


class QtrainError(ValueError):
    """A checkpoint, data file, setting or call that qtrain cannot work with. The message names it."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put the file, row or module at fault in front of any `QtrainError` raised inside."""
    try:
        yield
    except QtrainError as error:
        raise QtrainError(f"{place}: {error}") from error.__cause__


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn any library's report of a full disk into a `QtrainError`."""
    try:
        yield
    except QtrainError:
        raise
    except Exception as error:
        if found := _NO_DISK.search(f"{error} {error.__context__}"):  # torch.save fails again as it closes its file
            raise QtrainError(f"cannot write {path}: {found[0]}. Make room on its disk") from error
        raise


@contextmanager
def allocating(advice: str = "Free some, or lower max_length or the model's size") -> Iterator[None]:
    """Turn any library's report of exhausted memory into a `QtrainError`."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        for place, pattern in (("GPU", _NO_GPU_MEMORY), ("host", _NO_HOST_MEMORY)):
            if pattern.search(f"{type(error).__name__}: {error}"):
                raise QtrainError(f"the {place} ran out of memory. {advice}") from error
        raise


def one_line(error: BaseException) -> str:
    """Another library's message, to be quoted in ours."""
    return " ".join(str(error).split())


def first_line(error: BaseException) -> str:
    """The same, where the lines after the first are advice that would not help our user."""
    return str(error).strip().partition("\n")[0]
