"""Casts merged weights to 16 bits without losing the update."""

import torch
from torch import Tensor

_CHUNK = 2**24  # values at a time, since an embedding can have a billion


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """By stochastic rounding. Most of an update is under half a step of bfloat16, so the nearest value is the old one.

    The values seed the draws, so a merge can be repeated and tied tables stay equal.
    """
    if dtype.itemsize >= values.dtype.itemsize:
        return values.to(dtype, copy=True)
    flat, result = values.flatten(), torch.empty(values.shape, dtype=dtype, device=values.device)
    for exact, out in zip(flat.split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        random = torch.Generator(values.device).manual_seed(int(exact.view(torch.int16).sum(dtype=torch.int32)))
        nearest = exact.to(dtype)
        rest = exact - nearest
        beyond = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(rest).to(dtype))
        chances = rest / (beyond.to(exact.dtype) - nearest)
        draws = torch.rand(exact.shape, generator=random, device=exact.device)
        torch.where(draws < chances, beyond, nearest, out=out)
    return result
