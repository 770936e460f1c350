"""The values that a QuIP# matrix can take if only its codes change."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qtrain.formats.grid import Grid
from qtrain_kernels.quip.codebook import Codes, look_up, tables
from qtrain_kernels.quip.hadamard import Side, enter_reference
from qtrain_kernels.quip.search import nearest

_SEARCHED_AT_ONCE = 2**14  # vectors; each is scored against 256 rows or more


class Lattice(Grid):
    """QuIP#'s vectors, between its transforms and before its scale. A code holds the main one above the residual."""

    step = 8

    def __init__(self, inputs: Side, stored: Codes, outputs: Side, store: Callable[..., list[Tensor]]) -> None:
        """`store` gives the weight's tensors, from main and residual codes."""
        self._inputs, self._stored, self._outputs = inputs, stored, outputs
        self.codes, self.store = _joined(stored.main, stored.residual), lambda codes: store(*self._split(codes))

    def values(self, codes: Tensor, at: Any = ...) -> Tensor:
        main, residual = self._split(codes)
        values = look_up(main)
        return values if residual is None else values.add_(look_up(residual), alpha=self._stored.residual_scale)

    def nearest(self, targets: Tensor, codes: Tensor, at: Any = ...) -> Tensor:
        parts = (targets.reshape(-1, 8).split(_SEARCHED_AT_ONCE), codes.flatten().split(_SEARCHED_AT_ONCE))
        return torch.cat(list(map(self._search, *parts))).view(codes.shape)

    def spacing(self, codes: Tensor, at: Any = ...) -> Tensor:
        shortest = math.sqrt(2) * (1 if self._stored.residual is None else abs(self._stored.residual_scale))  # in E8
        return torch.full_like(codes, shortest, dtype=torch.float32)

    def shift_for(self, change: Tensor) -> Tensor:
        inner = both_sides(change, _undoing(self._outputs), _undoing(self._inputs))
        return inner.unflatten(1, (-1, 8)) / self._stored.scale

    def hessian(self, of_inputs: Tensor) -> Tensor:
        return both_sides(of_inputs, self._inputs, self._inputs)

    def _search(self, vectors: Tensor, present: Tensor) -> Tensor:
        main = nearest(vectors.contiguous())
        if self._stored.residual is None:
            return _joined(main, None)
        # Two stages need not find the best pair, nor even the present one, so the present main code is tried too.
        mains = torch.stack([self._split(present)[0], main])
        rest = (vectors - look_up(mains)).flatten(0, 1) / self._stored.residual_scale
        candidates = _joined(mains, nearest_residual(rest, self._stored.bits).view(2, -1))
        kept, fresh = (self.values(candidates) - vectors).square_().sum(-1)
        return torch.where(fresh < kept, candidates[1], candidates[0])

    def _split(self, codes: Tensor) -> tuple[Tensor, Tensor | None]:
        residual = None if self._stored.residual is None else codes.to(self._stored.residual.dtype)
        return (codes >> 16).short(), residual


def both_sides(matrix: Tensor, rows: Side, columns: Side) -> Tensor:
    return enter_reference(enter_reference(matrix, columns).T, rows).T


def nearest_residual(vectors: Tensor, bits: int) -> Tensor:
    if bits == 4:
        return nearest(vectors)
    table = tables(vectors.device).e81b
    return torch.addmm(table.square().sum(1), vectors, table.T, alpha=-2).argmin(1).to(torch.uint8)


def _joined(main: Tensor, residual: Tensor | None) -> Tensor:
    return main.int() << 16 | (0 if residual is None else residual.int() & 0xFFFF)


def _undoing(side: Side) -> Side:
    """Entering this side undoes leaving the other. Padding has signs of zero, which stay so."""
    scales = None if side.scales is None else side.scales.reciprocal().nan_to_num_(0, 0, 0)
    return side._replace(signs=side.signs.reciprocal().nan_to_num_(0, 0, 0), scales=scales)
