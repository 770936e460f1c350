"""Pads and repeats attention's heads, so that ranks get equal shares and every query stays with its keys."""

from dataclasses import dataclass
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.sizes import ceil_div


@dataclass(frozen=True)
class HeadLayout:
    """Heads travel in bundles of one key head, one value head and `queries` query heads.

    A group with more queries than that makes several bundles, each with a copy of its key and value heads. Zeros fill
    a group's last bundle, and whole bundles of zeros fill the last ranks. Tensors are `[B, S, heads, D]`.
    """

    groups: int
    group_size: int
    queries: int
    ranks: int

    @classmethod
    def choose(cls, query_heads: int, key_heads: int, ranks: int) -> Self:
        """The layout that sends the fewest heads, and of those the one that leaves a rank the least attention."""
        group_size = query_heads // key_heads
        layouts = [cls(key_heads, group_size, queries, ranks) for queries in range(1, group_size + 1)]
        return min(layouts, key=lambda layout: (layout.bundles * (layout.queries + 1), layout.bundles * layout.queries))

    @property
    def copies(self) -> int:
        return ceil_div(self.group_size, self.queries)

    @property
    def bundles(self) -> int:
        return ceil_div(self.groups * self.copies, self.ranks) * self.ranks

    def spread_queries(self, q: Tensor) -> Tensor:
        groups = _padded(q.unflatten(2, (self.groups, self.group_size)), self.copies * self.queries)
        return _padded(groups.flatten(2, 3), self.bundles * self.queries)

    def spread_keys(self, k: Tensor) -> Tensor:
        return _padded(k[:, :, :, None].expand(-1, -1, -1, self.copies, -1).flatten(2, 3), self.bundles)

    def collect(self, out: Tensor) -> Tensor:
        """The inverse of `spread_queries`."""
        width = self.copies * self.queries
        groups = _cut(out, self.groups * width).unflatten(2, (self.groups, width))
        return _cut(groups, self.group_size).flatten(2, 3)


def _padded(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[-2] == heads else F.pad(x, (0, 0, 0, heads - x.shape[-2]))


def _cut(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[-2] == heads else x[..., :heads, :]
