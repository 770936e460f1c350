"""Tokenises a text of any size a stretch at a time, into the tokens that it would give whole.

A tokenizer takes hundreds of bytes for each character that it is given, and treats the two ends of a text in ways of
its own. So stretches overlap, and tokens are taken only from well inside one.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qtrain.data import limits
from qtrain.errors import QtrainError

_STRETCH = 2**16  # characters
_MARGIN = 2**10


class Tokens(NamedTuple):
    """Token i stands for text[first[i] : last[i]]."""

    ids: NDArray[np.int32]
    first: NDArray[np.int64]
    last: NDArray[np.int64]

    def between(self, start: int, end: int, shift: int = 0) -> "Tokens":
        chosen = slice(np.searchsorted(self.first, start), np.searchsorted(self.first, end))
        return Tokens(self.ids[chosen], self.first[chosen] + shift, self.last[chosen] + shift)

    def boundary_before(self, position: int) -> int:
        return int(self.first[self.first <= position].max(initial=0))


def tokenize_in_stretches(
    pieces: Iterable[str], tokenize: Callable[[str], Tokens], finish: Callable[[str], str] = str
) -> Iterator[Tokens]:
    """Offsets count from the start of the whole text. `finish` puts the ending on the last stretch. An empty text gives
    nothing."""
    held, done, enough = "", 0, _STRETCH  # the tokens of held[:done] are already out
    passed = 0  # the characters before those held
    for piece in pieces:
        for first in range(0, len(piece), _STRETCH):
            if len(held) >= enough:
                tokens = tokenize(held)
                cut = tokens.boundary_before(len(held.rstrip()) - _MARGIN)
                restart = tokens.boundary_before(cut - _MARGIN)
                again = tokenize(held[restart:]).between(cut - restart, len(held) + 1)
                if restart > done and np.array_equal(again.ids, tokens.between(cut, len(held) + 1).ids):
                    yield tokens.between(done, cut, passed)
                    held, done, enough, passed = held[restart:], cut - restart, _STRETCH, passed + restart
                elif len(held) >= limits.UNBROKEN_CHARACTERS:
                    raise QtrainError(f"has {len(held):,} characters on end among which the tokenizer allows no break")
                else:
                    enough = min(2 * len(held), limits.UNBROKEN_CHARACTERS)
            held += piece[first : first + _STRETCH]
    if held:
        held = finish(held)
        yield tokenize(held).between(done, len(held) + 1, passed)
