"""The product with weights that share an input but not a product: QuIP#'s, and those on a back end of their own."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qtrain.formats.base import Weight
from qtrain.formats.quip import Quip, join_parts
from qtrain.layers.backends import DECODING, multiply
from qtrain.layers.chain import multiply_chain

Members = Sequence[tuple[Weight, str]]  # each with its back end


def forward_one_by_one(x: Tensor, members: Members, addend: Tensor | None, eight_bits: torch.dtype | None) -> Tensor:
    """`x @ W.T + addend`, with the outputs side by side. `addend` is a row, or a matrix that is overwritten."""
    width = sum(weight.format.out_features for weight, _ in members)
    out = addend if addend is not None and addend.ndim == 2 else x.new_empty(len(x), width)
    for weight, backend, columns in _with_columns(members):
        own = None if addend is None else addend[..., columns]
        _product(x, weight, backend, out[:, columns], own, eight_bits, False)
    return out


def backward_one_by_one(
    grad: Tensor, members: Members, addend: Tensor | None, eight_bits: torch.dtype | None
) -> Tensor:
    """`grad @ W + addend`, which overwrites `addend`."""
    out = grad.new_empty(len(grad), members[0][0].format.in_features) if addend is None else addend
    for weight, backend, columns in _with_columns(members):
        _product(grad[:, columns], weight, backend, out, addend, eight_bits, True)
        addend = out
    return out


def _with_columns(members: Members) -> Iterator[tuple[Weight, str, slice]]:
    first = 0
    for backend, alike in itertools.groupby(members, key=lambda member: member[1]):
        for weight in join_parts([weight for weight, _ in alike]):
            yield weight, backend, slice(first, first := first + weight.format.out_features)


def _product(
    x: Tensor,
    weight: Weight,
    backend: str,
    out: Tensor,
    addend: Tensor | None,
    eight_bits: torch.dtype | None,
    backward: bool,
) -> None:
    if isinstance(weight.format, Quip) and backend in DECODING:
        multiply_chain(x, weight, backend, out, addend, eight_bits, backward)
    else:
        out.copy_(multiply(x, weight, backend, addend, backward))
