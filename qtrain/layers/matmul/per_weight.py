"""The matmul with weights that share an input but not a matmul: QuIP#'s, those on a back end of their own, and
any that are given one token."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qtrain.formats.base import Weight
from qtrain.formats.quip import join_parts
from qtrain.layers.backends import matmul

Linears = Sequence[tuple[Weight, str]]  # each with its back end


def forward_one_by_one(x: Tensor, linears: Linears, addend: Tensor | None, quant_dtype: torch.dtype | None) -> Tensor:
    """`x @ W.T + addend`, with the outputs side by side. `addend` is a row, or a matrix that is overwritten."""
    width = sum(weight.format.out_features for weight, _ in linears)
    out = addend if addend is not None and addend.ndim == 2 else x.new_empty(len(x), width)
    for weight, backend, columns in _with_columns(linears):
        own = None if addend is None else addend[..., columns]
        matmul(x, weight, backend, own, False, out[:, columns], quant_dtype)
    return out


def backward_one_by_one(
    grad: Tensor, linears: Linears, addend: Tensor | None, quant_dtype: torch.dtype | None
) -> Tensor:
    """`grad @ W + addend`, which overwrites `addend`."""
    out = grad.new_empty(len(grad), linears[0][0].format.in_features) if addend is None else addend
    for weight, backend, columns in _with_columns(linears):
        matmul(grad[:, columns], weight, backend, addend, True, out, quant_dtype)
        addend = out
    return out


def _with_columns(linears: Linears) -> Iterator[tuple[Weight, str, slice]]:
    first = 0
    for backend, alike in itertools.groupby(linears, key=lambda linear: linear[1]):
        for weight in join_parts([weight for weight, _ in alike]):
            yield weight, backend, slice(first, first := first + weight.format.out_features)
