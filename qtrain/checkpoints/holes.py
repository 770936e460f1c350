"""Finds the zeros that an unfinished download leaves in a file of the right size.

Models hold zeros too: biases, padding rows, `1 + w` norms and layers that start at zero. But those begin where a row or
a tensor does, and stay within one layer. A download stops at any byte, and spares nothing after it.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qtrain.errors import QtrainError

_FEWEST_PROBES, _WIDEST_STRIDE = 256, 2**23  # downloaders fetch parts of 10 MB or more
_FEWEST_ZEROS = 8  # fewer bytes may be zero by chance
_WINDOW = 2**20  # bytes looked at in one go
_VOCABULARY = re.compile(r"(embed_tokens|embed_in|embed_out|wte|lm_head|token_embd|^output)\.weight$")


class Span(NamedTuple):
    """A tensor's bytes in its file."""

    name: str
    shape: Sequence[int]
    start: int
    end: int

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1


def refuse_holes(path: Path, spans: Sequence[Span]) -> None:
    """Reads a few bytes in every 8 MiB, and more only where those are zeros."""
    if not (spans := sorted((span for span in spans if span.start < span.end), key=lambda span: span.start)):
        return
    data = np.memmap(path, np.uint8, "r")
    for start, end in _runs_of_zeros(path, data, spans[0].start, spans[-1].end):
        zeroed = [span for span in spans if span.start < end and min(span.end, end) - start >= _FEWEST_ZEROS]
        is_tail = end == spans[-1].end
        if zeroed and (_breaks_off(data, zeroed[0], start, end, is_tail) or (is_tail and _are_lost(zeroed, start))):
            raise QtrainError(
                f"{path.name} has zeros in place of weights from byte {start:,}, in the tensor {zeroed[0].name}, as an "
                "unfinished download leaves a file; delete it and fetch it again"
            )


def _runs_of_zeros(path: Path, data: NDArray[np.uint8], first: int, last: int) -> Iterator[tuple[int, int]]:
    """Where each begins, and a place that it reaches. The one that ends the file comes first."""
    stride, end = min(max((last - first) // _FEWEST_PROBES, _FEWEST_ZEROS), _WIDEST_STRIDE), last
    with path.open("rb", buffering=0) as file:  # a probe through the map would read megabytes around it
        while (start := end - _FEWEST_ZEROS) >= first:
            file.seek(start)
            if not any(file.read(_FEWEST_ZEROS)):
                yield (start := _start_of_zeros(data, first, start)), end
            end = start - stride


def _start_of_zeros(data: NDArray[np.uint8], first: int, end: int) -> int:
    for stop in range(end, first, -_WINDOW):
        start = max(stop - _WINDOW, first)
        if (window := data[start:stop]).max():
            return start + len(window.tobytes().rstrip(b"\0"))
    return first


def _breaks_off(data: NDArray[np.uint8], span: Span, start: int, end: int, is_tail: bool) -> bool:
    """Whether a row's values give way to zeros that outlast the row, where neither padding nor sparsity explains it."""
    if start <= span.start or span.name.endswith("bias"):
        return False
    row = (span.end - span.start) // (span.shape[0] if span.is_matrix else 1)
    missing = (span.start - start) % row
    if missing < _FEWEST_ZEROS or not (is_tail or end > start + missing):
        return False
    rows = data[max(span.start, start + missing - row * (2 + _WINDOW // row)) : start + missing].reshape(-1, row)
    before = rows[rows.any(axis=1)].ravel()[:-missing]
    is_dense = 4 * int(np.count_nonzero(before[-64:])) >= len(before[-64:])
    return is_dense and bytes(missing // 2) not in before.tobytes()


def _are_lost(zeroed: Sequence[Span], start: int) -> bool:
    """Whether the zeros that end a file are more than one matrix's padding, or one layer that starts at zero."""
    matrices = [span for span in zeroed if span.is_matrix]
    if len({span.name.rpartition(".")[0] for span in matrices}) > 1:
        return True
    return any(
        span.start < start <= (span.start + span.end) // 2 or (start <= span.start and _VOCABULARY.search(span.name))
        for span in matrices
    )
