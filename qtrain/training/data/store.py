"""Keeps tokenised examples on disk, with eight bytes for each in memory."""

import tempfile
import weakref
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray

from qtrain.errors import QtrainError
from qtrain.training.data.encoding import Example

Item = TypeVar("Item")

_TOKEN_BYTES = 5  # an example's ids as int32, then a byte each for whether it is trained
_CHECKED_EVERY = 2**26  # bytes
_ADVICE = "set TMPDIR to a folder on a disk with room for five bytes a token"


class OnDemand(Sequence[Item]):
    """A list whose items are made when they are asked for."""

    def __init__(self, length: int, make: Callable[[int], Item]) -> None:
        self._indices, self._make = range(length), make

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)


class ExampleStore(Sequence[Example]):
    """Its file has no name, so it goes when the process does, however that ends. It is read and not mapped, so it never
    counts as the process's memory."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir())
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the store)
        weakref.finalize(self, self._file.close)
        self._bounds = array("q", [0])  # in tokens

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        return OnDemand(len(self), self._read)[index]

    def append(self, example: Example) -> None:
        start, rest = self._bounds[-1] * _TOKEN_BYTES, example.ids.tobytes() + example.trained.tobytes()
        if start // _CHECKED_EVERY < (start + len(rest)) // _CHECKED_EVERY:
            self._require_memory_to_spare(start)
        try:
            self._file.seek(start)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise QtrainError(f"cannot keep the tokens in {self._folder} ({error.strerror}); {_ADVICE}") from error
        self._bounds.append(self._bounds[-1] + len(example.ids))

    def lengths(self) -> NDArray[np.int64]:
        bounds = np.frombuffer(self._bounds, dtype=np.int64)
        return bounds[1:] - bounds[:-1]

    def _read(self, index: int) -> Example:
        start, length = self._bounds[index], self._bounds[index + 1] - self._bounds[index]
        self._file.seek(start * _TOKEN_BYTES)
        record = bytearray(self._file.read(length * _TOKEN_BYTES))
        return Example(np.frombuffer(record, np.int32, length), np.frombuffer(record, np.bool_, length, 4 * length))

    def _require_memory_to_spare(self, size: int) -> None:
        """A RAM disk may not fill before the memory does, and then the process is killed without a word."""
        mounts = [mount for mount in psutil.disk_partitions(all=True) if self._is_under(mount.mountpoint)]
        nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
        if nearest and nearest.fstype in ("tmpfs", "ramfs") and size > psutil.virtual_memory().available:
            raise QtrainError(f"{self._folder} is a RAM disk, and the tokens fill half of the free memory; {_ADVICE}")

    def _is_under(self, mountpoint: str) -> bool:
        return self._folder.resolve().is_relative_to(mountpoint)


def lengths_of(examples: Sequence[Example]) -> NDArray[np.int64]:
    if isinstance(examples, ExampleStore):
        return examples.lengths()
    return np.array([len(example.ids) for example in examples], dtype=np.int64)
