"""Documents that begin alike, in a row that holds each such beginning once.

In a causal model, what a token computes depends only on the tokens up to it. So one token can be the original of all
that have the same past, and they its copies. Only what mixes tokens needs the documents whole.

For FlashAttention, which takes fewer queries than keys, only keys and values are copied out. qtrain's own attention and
the recurrences copy all their inputs, and keep the row's outputs. A token's gradient is its copies' sum.
"""

import itertools
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Prefixes(NamedTuple):
    """A document's own tokens, the originals, are its last. It may have none."""

    sources: Tensor  # for each token of the whole documents, its original's place in the row
    places: Tensor  # for each token of the row, its place in the whole documents
    cu_seqlens: Tensor  # int32 [documents + 1], into the row

    @classmethod
    def of(cls, originals: Tensor, bounds: list[int], device: torch.device) -> Self:
        """`bounds` are those of the whole documents."""
        counts = F.pad((own := is_original(originals)).cumsum(0), (1, 0))
        return cls(*(x.to(device) for x in (counts[originals], own.nonzero()[:, 0], counts[bounds].int())))


def find_originals(tokens: Tensor, sizes: list[int]) -> Tensor:
    """Each token's, as an index. `tokens` is on the CPU, and has a row of all that tells each from another."""
    starts = list(itertools.accumulate(sizes[:-1]))
    originals = np.arange(len(tokens))
    documents = zip(np.split(tokens.numpy(), starts), np.split(originals, starts), strict=True)
    # Once sorted, a document has no more in common with any earlier one than with its neighbour.
    for (before, theirs), (document, own) in itertools.pairwise(sorted(documents, key=lambda each: each[0].tobytes())):
        is_alike = (before[: len(document)] == document[: len(before)]).all(1)
        length = len(is_alike) if is_alike.all() else is_alike.argmin()
        own[:length] = theirs[:length]
    return torch.from_numpy(originals)


def is_original(originals: Tensor) -> Tensor:
    return originals == torch.arange(len(originals))


def with_copies(x: Tensor, sources: Tensor) -> Tensor:
    """`x[sources]`."""
    return _Copies.apply(x, sources.to(x.device))


class _Copies(torch.autograd.Function):
    """torch's own backward would round to 16 bits after each of a token's copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        ctx.shape = x.shape
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.saved_tensors[0], wide).to(grad.dtype), None
