"""Finds the E8P12 code nearest to each vector: float32 `[V, 8]` to int16 `[V]`. Ties go either way.

For each shift of 1/4, the best signs are those of the shifted vector `z`, so only the 256 rows of magnitudes need
scoring. A row that needs the other parity of minus signs must get one lane wrong, and takes the cheapest:

    distance(row) = |z|^2 + |row|^2 - 2 * abs(z) . row + (4 * min(abs(z) * row) if the parity is wrong)
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.quip.codebook import CLOSED_ROWS, tables
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK = 8  # a search has a vector for each of a weight's rows, and 1,024 of them should fill a GPU


def nearest_reference(vectors: Tensor) -> Tensor:
    known = tables(vectors.device)
    shifted = torch.cat([vectors - 0.25, vectors + 0.25])
    sizes, negative = shifted.abs(), (shifted < 0).int()

    # Among rows that come in every permutation, the best one's cheapest lane is the smallest of `sizes`.
    smallest, lane = sizes.min(1)
    flips = known.magnitudes.T[lane].mul_(smallest[:, None])
    flips[:, CLOSED_ROWS:] = (sizes[:, :, None] * known.magnitudes.T[:, CLOSED_ROWS:]).amin(1)
    is_wrong = (known.is_odd ^ torch.arange(2, device=vectors.device)[:, None]).float()[negative.sum(1) % 2]
    distances = torch.addmm(known.magnitudes.square().sum(1), sizes, known.magnitudes.T, alpha=-2)
    distance, row = distances.addcmul_(flips, is_wrong, value=4).min(1)

    cheapest = (sizes * known.magnitudes[row]).argmin(1, keepdim=True)
    negative ^= torch.zeros_like(negative).scatter_(1, cheapest, is_wrong.gather(1, row[:, None]).int())
    negative[:, 7] ^= known.is_odd[row]
    raised, lowered = ((row << 8) + (negative << known.sign_bits).sum(1)).chunk(2)
    raised_distance, lowered_distance = (distance + sizes.square().sum(1)).chunk(2)
    return torch.where(raised_distance <= lowered_distance, raised, lowered ^ 1).to(torch.int16)


@jit
def _nearest_at_shift(vector_ptrs: Pointer, known: Pointer, shift: Index) -> tuple[Block, Block]:
    magnitudes_ptr, is_odd_ptr, sign_bits_ptr = known
    rows, lanes = tl.arange(0, 256)[None, :], tl.arange(0, 8)[None, :]
    shifted = tl.load(vector_ptrs + lanes) - shift
    negative = (shifted < 0).to(tl.int32)
    parity = tl.sum(negative, 1, keep_dims=True) % 2

    distances = tl.zeros((shifted.shape[0], 256), tl.float32)
    flips = tl.full(distances.shape, float("inf"), tl.float32)
    for lane in tl.static_range(8):
        size, magnitude = tl.abs(tl.load(vector_ptrs + lane) - shift), tl.load(magnitudes_ptr + rows * 8 + lane)
        distances += (size - magnitude) * (size - magnitude)
        flips = tl.minimum(flips, size * magnitude)
    distances += tl.where(parity == tl.load(is_odd_ptr + rows), 0.0, 4 * flips)
    row = tl.argmin(distances, 1)

    is_odd = tl.load(is_odd_ptr + row)[:, None]
    cheapest = tl.argmin(tl.abs(shifted) * tl.load(magnitudes_ptr + row[:, None] * 8 + lanes), 1)
    negative ^= tl.where(lanes == cheapest[:, None], parity ^ is_odd, 0) ^ tl.where(lanes == 7, is_odd, 0)
    return tl.min(distances, 1), (row << 8) + tl.sum(negative << tl.load(sign_bits_ptr + lanes), 1)


@jit
def _nearest_kernel(vectors_ptr: Pointer, codes_ptr: Pointer, known: Pointer, V: Index, BLOCK: tl.constexpr) -> None:
    v = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    vector_ptrs = vectors_ptr + tl.minimum(v, V - 1)[:, None] * 8
    raised_distance, raised = _nearest_at_shift(vector_ptrs, known, 0.25)
    lowered_distance, lowered = _nearest_at_shift(vector_ptrs, known, -0.25)
    tl.store(codes_ptr + v, tl.where(raised_distance <= lowered_distance, raised, lowered ^ 1), mask=v < V)


@dispatch(nearest_reference)
def nearest(vectors: Tensor) -> Tensor:
    V, known = len(vectors), tables(vectors.device)
    codes = vectors.new_empty(V, dtype=torch.int16)
    pointers = (known.magnitudes, known.is_odd, known.sign_bits)
    launch(_nearest_kernel, (ceil_div(V, _BLOCK),), vectors.contiguous(), codes, pointers, V, BLOCK=_BLOCK)
    return codes
