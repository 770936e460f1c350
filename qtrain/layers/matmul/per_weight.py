"""The product with weights that share an input but not a product: QuIP#'s, those on a back end of their own, and
any that are given one token."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qtrain.formats.base import Weight
from qtrain.formats.quip import join_parts
from qtrain.layers.backends import multiply

Members = Sequence[tuple[Weight, str]]  # each with its back end


def forward_one_by_one(x: Tensor, members: Members, addend: Tensor | None, eight_bits: torch.dtype | None) -> Tensor:
    """`x @ W.T + addend`, with the outputs side by side. `addend` is a row, or a matrix that is overwritten."""
    width = sum(weight.format.out_features for weight, _ in members)
    out = addend if addend is not None and addend.ndim == 2 else x.new_empty(len(x), width)
    for weight, backend, columns in _with_columns(members):
        own = None if addend is None else addend[..., columns]
        multiply(x, weight, backend, own, False, out[:, columns], eight_bits)
    return out


def backward_one_by_one(
    grad: Tensor, members: Members, addend: Tensor | None, eight_bits: torch.dtype | None
) -> Tensor:
    """`grad @ W + addend`, which overwrites `addend`."""
    out = grad.new_empty(len(grad), members[0][0].format.in_features) if addend is None else addend
    for weight, backend, columns in _with_columns(members):
        multiply(grad[:, columns], weight, backend, addend, True, out, eight_bits)
        addend = out
    return out


def _with_columns(members: Members) -> Iterator[tuple[Weight, str, slice]]:
    first = 0
    for backend, alike in itertools.groupby(members, key=lambda member: member[1]):
        for weight in join_parts([weight for weight, _ in alike]):
            yield weight, backend, slice(first, first := first + weight.format.out_features)
