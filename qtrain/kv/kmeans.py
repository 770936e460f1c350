"""Weighted k-means, for all of a layer's groups at once."""

import torch
from torch import Generator, Tensor

from qtrain_kernels.kv.codes import Coded
from qtrain_kernels.kv.encode import encode


def fit(pieces: Tensor, weights: Tensor, entries: int, iterations: int, generator: Generator) -> Tensor:
    """From float32 `pieces [G, N, c]` and positive `weights [G, N]` to float16 centres `[G, entries, c]`.

    A piece goes to its nearest centre as that will be stored, and a centre to the weighted mean of its pieces.
    """
    centres = _spread_out(pieces, weights, entries, generator).half()
    weighted = torch.cat([pieces * weights[..., None], weights[..., None]], dim=2)
    for _ in range(iterations):
        codes = pieces.new_empty(1, *weights.shape, 1, dtype=torch.uint8)
        nearest = encode(pieces[None], Coded(codes, centres[:, None]))[0].long()
        sums = weighted.new_zeros(len(pieces), entries, weighted.shape[2])
        sums.scatter_add_(1, nearest.expand_as(weighted), weighted)
        means, is_empty = sums[..., :-1] / sums[..., -1:], sums[..., -1:] == 0
        if is_empty.any():  # those start again at the pieces that are served worst
            costs = (pieces - means.take_along_dim(nearest, 1)).square().sum(2) * weights
            worst = costs.topk(entries).indices[..., None].take_along_dim((is_empty.cumsum(1) - 1).clamp(min=0), 1)
            means = pieces.take_along_dim(worst, 1).where(is_empty, means)
        centres = means.half()
    return centres


def _spread_out(pieces: Tensor, weights: Tensor, entries: int, generator: Generator) -> Tensor:
    """k-means++: each next centre is a piece, drawn by its weight times its squared distance from those so far."""
    channels = pieces.mT.contiguous()  # with the long axis last, a CPU is several times as fast
    draws = torch.rand(entries, len(pieces), 1, generator=generator).to(pieces.device)
    centres, costs = [], None
    for draw in draws:
        running = (weights if costs is None else costs).cumsum(1)
        chosen = torch.searchsorted(running, draw * running[:, -1:])
        centres.append(channels.take_along_dim(chosen[:, None], 2))
        own = (channels - centres[-1]).square_().sum(1).mul_(weights)
        costs = own if costs is None else torch.minimum(costs, own)
    return torch.cat(centres, dim=2).mT.contiguous()
