"""The values that a stored matrix can take if only its codes change.

A grid has a code for each row and place, and a place is `step` consecutive columns. Methods take the codes at some
index `at` of that `[rows, places]` matrix, and values have one more axis, of length `step`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qtrain.formats.base import Weight
from qtrain.formats.block_fp8 import BlockFp8
from qtrain.formats.grouped_int import GroupedInt
from qtrain.formats.nf4 import Nf4
from qtrain.formats.quip import Quip
from qtrain.quantize.quip import both_sides, nearest_residual
from qtrain_kernels.bit_packing import pack, unpack
from qtrain_kernels.nf4 import group_scales
from qtrain_kernels.quip.codebook import look_up
from qtrain_kernels.quip.hadamard import Side
from qtrain_kernels.quip.search import nearest

_SEARCHED_AT_ONCE = 2**14  # vectors; each is scored against 256 rows or more


class Grid(ABC):
    """`weights` are the layers that read the matrix: one, or several in QuIP#'s official layout."""

    step: int
    codes: Tensor  # int32, as they are stored

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = weights

    @abstractmethod
    def values(self, codes: Tensor, at: Any = ...) -> Tensor: ...

    @abstractmethod
    def nearest(self, targets: Tensor, codes: Tensor, at: Any = ...) -> Tensor:
        """`codes` are the present ones, which are not given up for others of the same value."""

    @abstractmethod
    def spacing(self, codes: Tensor, at: Any = ...) -> Tensor:
        """About how far each value is from its neighbours: more than half way to any of them."""

    @abstractmethod
    def weights(self, codes: Tensor) -> list[Weight]: ...

    def targets(self, changes: Sequence[Tensor]) -> Tensor:
        """The values that would add these to the layers' weights."""
        return self.values(self.codes).add_(changes[0][..., None])

    def hessian(self, of_inputs: Tensor) -> Tensor:
        """Of what the values multiply."""
        return of_inputs

    def neighbours(self, codes: Tensor, directions: Tensor, at: Any = ...) -> tuple[Tensor, Tensor]:
        """The next codes in these directions, and how they would change the values."""
        present = self.values(codes, at)
        units = directions / directions.norm(dim=-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        found = self.nearest(units.mul_(self.spacing(codes, at)[..., None]).add_(present), codes, at)
        return found, self.values(found, at).sub_(present)


def grid_of(weights: Sequence[Weight]) -> Grid:
    return _Lattice(weights) if isinstance(weights[0].format, Quip) else _Levels(weights)


class _Levels(Grid):
    """A value is `scale * (table[code] - zero)`. The table may be in any order, and hold repeats and NaN."""

    step = 1

    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__(weights)
        self.codes, self._table, self._scales, self._zeros = _levels_of(weights[0])
        usable = self._table.isfinite().nonzero()[:, 0]
        levels, ranks = self._table[usable].unique(return_inverse=True)
        self._midpoints = (levels[:-1] + levels[1:]) / 2
        self._code_of_rank = torch.zeros_like(levels, dtype=torch.int32)
        self._code_of_rank.scatter_reduce_(0, ranks, usable.int(), "amin", include_self=False)
        self._spacings = torch.zeros_like(self._table).index_copy_(0, usable, torch.gradient(levels)[0][ranks])

    def values(self, codes: Tensor, at: Any = ...) -> Tensor:
        return self._table[codes].sub_(self._zeros[at]).mul_(self._scales[at])[..., None]

    def nearest(self, targets: Tensor, codes: Tensor, at: Any = ...) -> Tensor:
        scaled = (targets[..., 0] / (scales := self._scales[at])).add_(self._zeros[at]).contiguous()
        found = self._code_of_rank[torch.bucketize(scaled, self._midpoints, out_int32=True)]
        return torch.where((self._table[found] == self._table[codes]) | (scales == 0), codes, found)

    def spacing(self, codes: Tensor, at: Any = ...) -> Tensor:
        return self._spacings[codes].mul_(self._scales[at]).abs_()

    def weights(self, codes: Tensor) -> list[Weight]:
        form, tensors = self._weights[0]
        if isinstance(form, GroupedInt):
            order = form.codes(tensors).order
            stored = pack(codes.T if order is None else codes.T[order], form.bits)
        else:
            stored = codes.to(torch.uint8) if isinstance(form, BlockFp8) else pack(codes.T, 4)
        return [Weight(form, [stored.contiguous(), *tensors[1:]])]


def _levels_of(weight: Weight) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes, the table, and each weight's scale and zero point."""
    form, device = weight.format, weight.tensors[0].device
    n, k = torch.arange(form.out_features, device=device), torch.arange(form.in_features, device=device)
    zeros = torch.zeros((), device=device).expand(len(n), len(k))
    if isinstance(form, GroupedInt):
        words, scales, zeros, groups = form.unsorted(weight.tensors)
        codes, table = unpack(words, form.bits, len(k)).T, torch.arange(2.0**form.bits, device=device)
        scales, zeros = scales.T.float()[:, groups], zeros.T[:, groups]
    elif isinstance(form, Nf4):
        indexed = form.codes(weight.tensors)
        codes, table = unpack(indexed.words, 4, len(k)).T, indexed.table
        scales = group_scales(indexed).T[:, k // indexed.group_size]
    else:
        assert isinstance(form, BlockFp8), form
        blocks = form.blocks(weight.tensors)
        codes, table = blocks.codes.int(), torch.arange(256, device=device).byte().view(torch.float8_e4m3fn).float()
        scales = blocks.scales[:, k // form.block_columns][n // form.block_rows]
    return codes.contiguous(), table, scales.contiguous(), zeros


class _Lattice(Grid):
    """QuIP#'s vectors, between its transforms and before its scale. A code holds the main one above the residual."""

    step = 8

    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__(weights)
        self._chains = [form.chain(weight.tensors) for weight in weights if isinstance(form := weight.format, Quip)]
        self._stored = self._chains[0].codes
        self.codes = _joined(self._stored.main, self._stored.residual)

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

    def weights(self, codes: Tensor) -> list[Weight]:
        new = dict(zip(("codes", "residual_codes"), self._split(codes), strict=True))
        tensors = [
            old if (own := new.get(name)) is None else own.contiguous().view(torch.uint8)
            for name, old in zip(self._weights[0].format.tensor_names, self._weights[0].tensors, strict=True)
        ]
        return [weight._replace(tensors=tensors) for weight in self._weights]

    def targets(self, changes: Sequence[Tensor]) -> Tensor:
        targets = self.values(self.codes)
        for change, chain in zip(changes, self._chains, strict=True):
            inner = both_sides(change, _undoing(chain.outputs), _undoing(chain.inputs))
            targets.add_(inner.unflatten(1, (-1, 8)), alpha=1 / self._stored.scale)
        return targets

    def hessian(self, of_inputs: Tensor) -> Tensor:
        return both_sides(of_inputs, self._chains[0].inputs, self._chains[0].inputs)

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


def _joined(main: Tensor, residual: Tensor | None) -> Tensor:
    return main.int() << 16 | (0 if residual is None else residual.int() & 0xFFFF)


def _undoing(side: Side) -> Side:
    """Entering this side undoes leaving the other. Padding has signs of zero, which stay so."""
    scales = None if side.scales is None else side.scales.reciprocal().nan_to_num_(0, 0, 0)
    return side._replace(signs=side.signs.reciprocal().nan_to_num_(0, 0, 0), scales=scales)
