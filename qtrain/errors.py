"""The error for faults that a user can fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class QtrainError(ValueError):
    """A checkpoint, data file, setting or call that qtrain cannot work with. The message names it."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put the file, row or module at fault in front of any `QtrainError` raised inside."""
    try:
        yield
    except QtrainError as error:
        raise QtrainError(f"{place}: {error}") from error.__cause__
