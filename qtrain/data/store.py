"""Keeps tokenised examples on disk, with eight bytes for each in memory."""

import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qtrain.data.encoding import Example
from qtrain.errors import QtrainError

Item = TypeVar("Item")

_TOKEN_BYTES = 5  # an example's ids as int32, then a byte each for whether it is trained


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
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the store)
        weakref.finalize(self, self._file.close)
        self._bounds = array("q", [0])  # in tokens
        self.has_chats = False  # whether any example came from a chat or an exchange
        self.choice: str | None = None  # a hash of the rows, if they are a share that was held out

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        return OnDemand(len(self), self._read)[index]

    def append(self, example: Example) -> None:
        start, rest = self._bounds[-1] * _TOKEN_BYTES, example.ids.tobytes() + example.trained.tobytes()
        try:
            self._file.seek(start)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise QtrainError(
                f"cannot keep the tokens in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder on a disk with room for five bytes a token"
            ) from error
        self._bounds.append(self._bounds[-1] + len(example.ids))

    def only(self, indices: Iterable[int]) -> "ExampleStore":
        chosen = ExampleStore()
        chosen.has_chats = self.has_chats
        for index in indices:
            chosen.append(self._read(index))
        return chosen

    def lengths(self) -> NDArray[np.int64]:
        bounds = np.frombuffer(self._bounds, dtype=np.int64)
        return bounds[1:] - bounds[:-1]

    def _read(self, index: int) -> Example:
        start, length = self._bounds[index], self._bounds[index + 1] - self._bounds[index]
        self._file.seek(start * _TOKEN_BYTES)
        record = bytearray(self._file.read(length * _TOKEN_BYTES))
        return Example(np.frombuffer(record, np.int32, length), np.frombuffer(record, np.bool_, length, 4 * length))


def lengths_of(examples: Sequence[Example]) -> NDArray[np.int64]:
    if isinstance(examples, ExampleStore):
        return examples.lengths()
    return np.array([len(example.ids) for example in examples], dtype=np.int64)
