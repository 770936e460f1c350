"""What work must find again to repeat itself: autocast, and its random numbers."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from qtrain.layers.streams import is_capturing


@dataclass
class _Tape:
    """The seeds that a captured pass has drawn. A capture cannot rewind the generator, so it rewinds this."""

    seeds: list[Tensor] = field(default_factory=list)
    position: int = 0


_tape: ContextVar[_Tape | None] = ContextVar("tape", default=None)


def dropout_seeds(count: int, device: torch.device) -> Tensor:
    """int32 `[count, 1]`."""
    tape = _tape.get() or _Tape()
    if tape.position == len(tape.seeds):
        tape.seeds.append(torch.randint(2**31 - 1, (count, 1), dtype=torch.int32, device=device))
    tape.position += 1
    return tape.seeds[tape.position - 1]


@contextlib.contextmanager
def taping_seeds(tape: _Tape | None = None) -> Iterator[None]:
    """Work in here repeats its `dropout_seeds`, but no other random numbers."""
    token = _tape.set(replace(tape) if tape else _Tape())
    try:
        yield
    finally:
        _tape.reset(token)


class Conditions:
    """As they are now."""

    def __init__(self, like: Tensor) -> None:
        self._kind = kind = like.device.type
        self._autocast = {"dtype": torch.get_autocast_dtype(kind), "enabled": torch.is_autocast_enabled(kind)}
        self._tape = (tape := _tape.get()) and replace(tape)
        is_captured = tape or is_capturing(like.device)
        self._generators = None if is_captured else (torch.get_rng_state(), *get_device_states(like))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with self.autocast(), self.same_random_numbers():
            yield

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """With gradients enabled."""
        with torch.enable_grad(), torch.autocast(self._kind, **self._autocast):  # type: ignore[arg-type]
            yield

    @contextlib.contextmanager
    def same_random_numbers(self) -> Iterator[None]:
        if self._generators is None:
            with taping_seeds(self._tape):
                yield
            return
        with torch.random.fork_rng(self._generators[1]):
            self.rewind()
            yield

    def rewind(self) -> None:
        """The generators, and for good."""
        assert self._generators
        torch.set_rng_state(self._generators[0])
        set_device_states(*self._generators[1:])
