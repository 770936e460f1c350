"""The values that a stored matrix can take if only its codes change.

A grid has a code for each row and place, and a place is `step` consecutive columns. Methods take the codes at some
index `at` of that `[rows, places]` matrix, and values have one more axis, of length `step`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Grid(ABC):
    step: int
    codes: Tensor  # int32, as they are stored
    store: Callable[[Tensor], list[Tensor]]  # gives the weight's tensors, with other codes

    @abstractmethod
    def values(self, codes: Tensor, at: Any = ...) -> Tensor: ...

    @abstractmethod
    def nearest(self, targets: Tensor, codes: Tensor, at: Any = ...) -> Tensor:
        """`codes` are the present ones, which are not given up for others of the same value."""

    @abstractmethod
    def spacing(self, codes: Tensor, at: Any = ...) -> Tensor:
        """About how far each value is from its neighbours: more than half way to any of them."""

    def shift_for(self, change: Tensor) -> Tensor:
        """The change of the values that adds this to the layer's weight."""
        return change[..., None]

    def hessian(self, of_inputs: Tensor) -> Tensor:
        """Of what the values multiply."""
        return of_inputs

    def neighbours(self, codes: Tensor, directions: Tensor, at: Any = ...) -> tuple[Tensor, Tensor]:
        """The next codes in these directions, and how they would change the values."""
        present = self.values(codes, at)
        units = directions / directions.norm(dim=-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        found = self.nearest(units.mul_(self.spacing(codes, at)[..., None]).add_(present), codes, at)
        return found, self.values(found, at).sub_(present)


class Levels(Grid):
    """A value is `scale * (table[code] - zero) + offset`. The table may be in any order, and hold repeats and NaN.

    All but the table have an entry for each weight. No code under `least_code` is chosen.
    """

    step = 1

    def __init__(
        self,
        codes: Tensor,
        table: Tensor,
        scales: Tensor,
        store: Callable[[Tensor], list[Tensor]],
        zeros: Tensor | None = None,
        offsets: Tensor | None = None,
        least_code: int = 0,
    ) -> None:
        self.codes, self._table, self._scales, self.store = codes.contiguous(), table, scales.contiguous(), store
        nothing = table.new_zeros(()).expand_as(codes)
        self._zeros, self._offsets = (nothing if part is None else part for part in (zeros, offsets))
        usable = table.isfinite().nonzero()[:, 0]
        levels, ranks = table[usable].unique(return_inverse=True)
        self._midpoints = (levels[:-1] + levels[1:]) / 2
        self._code_of_rank = torch.zeros_like(levels, dtype=torch.int32)
        self._code_of_rank.scatter_reduce_(0, ranks, usable.int(), "amin", include_self=False).clamp_(min=least_code)
        self._spacings = torch.zeros_like(table).index_copy_(0, usable, torch.gradient(levels)[0][ranks])

    def values(self, codes: Tensor, at: Any = ...) -> Tensor:
        return self._table[codes].sub_(self._zeros[at]).mul_(self._scales[at]).add_(self._offsets[at])[..., None]

    def nearest(self, targets: Tensor, codes: Tensor, at: Any = ...) -> Tensor:
        scaled = (targets[..., 0] - self._offsets[at]).div_(scales := self._scales[at]).add_(self._zeros[at])
        found = self._code_of_rank[torch.bucketize(scaled.contiguous(), self._midpoints, out_int32=True)]
        return torch.where((self._table[found] == self._table[codes]) | (scales == 0), codes, found)

    def spacing(self, codes: Tensor, at: Any = ...) -> Tensor:
        return self._spacings[codes].mul_(self._scales[at]).abs_()
