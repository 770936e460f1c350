"""The fixed Hadamard matrices that QuIP# checkpoints rely on and do not hold.

An equivalent matrix, with other signs or another order of rows, would decode to noise, so each construction here is
the very one that the writers used.
"""

import functools

import torch
from torch import Tensor

from qtrain.errors import QtrainError

_PALEY_ONE = (12, 20, 44, 60, 68, 84, 108, 132, 140, 164, 180)
_SYMMETRIC_PALEY_ONE = (212, 228, 252)
_PALEY_TWO = (28, 36, 76, 124, 148, 196, 204, 220)
# The first rows of Williamson's four circulant blocks, up to their middles: the rest mirrors that.
_WILLIAMSON = {
    52: "+-+--++ +---+++ ++-+--+ +----+-",
    92: "+++-+++-+--- +++---++-+-+ +-++-++--+++ ++---+---+-+",
    100: "+-++++----++- +++-+++---+-+ +-++-+++-++-- +--++-+-+----",
    116: "++--+--+-+++-++ ++++-++-+---+++ +-+---++--+-+++ +++---++--+-+--",
    124: "+--+++-+--+----+ +--+++-+--+----+ +-----+++-+-+--+ ++++++---+-+-++-",
    156: "+++--+-+-----+--++-- ++++---+--++----+-+- +++--++-+---+-+--+-- +---++-+-+-----+++-+",
    172: "+---++--++++-+-+++-++- ++-++++++----+-+--++-+ +++-+-++--+-+-++++-+-- ++---++++-+--+--++----",
    244: "++--+--++--+-+-++++--+-----+--- ++--+--++--+-+-++++--+-----+--- "
    "+---+-+-++++---++--+-++-+---+++ ++++-+-+----+++--++-+--+-+++---",
}


@functools.cache
def fixed_factor(order: int, is_official: bool) -> Tensor:
    """Orthogonal, in float64. The two layouts differ at order 124 alone."""
    if order in _WILLIAMSON and (is_official or order not in _PALEY_TWO):
        matrix = _williamson(_WILLIAMSON[order].split())
    elif order in _PALEY_TWO:
        matrix = _paley_two(order // 2 - 1)
    elif order in _PALEY_ONE:
        matrix = _paley_one(order - 1)
    elif order in _SYMMETRIC_PALEY_ONE:
        matrix = _symmetric_paley_one(order - 1)
    else:
        raise QtrainError(
            f"its width needs QuIP-for-all's Hadamard matrix of order {order}, which has no known construction and is "
            "not in the checkpoint; quantize the model again, with `qtrain quantize` or with use_rand"
        )
    return matrix.double() / order**0.5


def _bordered_characters(prime: int, row_step: int, column_step: int) -> Tensor:
    """A first row and column of ones, around the quadratic character of `row_step * i + column_step * j`."""
    residues = torch.arange(prime)
    character = torch.full((prime,), -1).index_fill_(0, residues**2 % prime, 1)
    character[0] = 0
    inner = character[(row_step * residues[:, None] + column_step * residues) % prime]
    return torch.nn.functional.pad(inner, (1, 0, 1, 0), value=1)


def _paley_one(prime: int) -> Tensor:
    matrix = _bordered_characters(prime, 1, -1).fill_diagonal_(1)
    matrix[0, 1:] = -1
    return matrix


def _symmetric_paley_one(prime: int) -> Tensor:
    matrix = _bordered_characters(prime, 1, 1)
    return matrix.masked_fill_(matrix == 0, -1)


def _paley_two(prime: int) -> Tensor:
    conference, identity = _bordered_characters(prime, -1, 1).fill_diagonal_(0), torch.eye(prime + 1, dtype=torch.int64)
    return _blocks([conference + identity, conference - identity], [conference - identity, -conference - identity])


def _williamson(half_rows: list[str]) -> Tensor:
    rows = [torch.tensor([1 if sign == "+" else -1 for sign in half + half[:0:-1]]) for half in half_rows]
    a, b, c, d = (torch.stack([row.roll(shift) for shift in range(len(row))]) for row in rows)
    return _blocks([a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a])


def _blocks(*rows: list[Tensor]) -> Tensor:
    return torch.cat([torch.cat(row, dim=1) for row in rows])
