"""Sorts a layer's work by expert. Each of a token's choices is a row, and each expert's rows are consecutive.

A choice of `experts` or more is of no expert, as in transformers. Its row comes last, and nothing computes or adds it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl, uses_triton
from qtrain_kernels.sizes import ceil_div, next_power_of_2

_TILES_AT_ONCE, _BLOCK_N = 16, 1024


class Routing(NamedTuple):
    tokens: Tensor  # int32 [rows]: each row's token
    rows: Tensor  # int32 [tokens, choices]: each choice's row
    bounds: Tensor  # int32 [experts + 1], of the experts' rows
    tiles: Tensor  # int32 [tiles, 3]: an expert, a first row, and that expert's last bound. The spare ones are empty

    @property
    def experts(self) -> int:
        return len(self.bounds) - 1

    @property
    def mean_rows(self) -> float:
        return len(self.tokens) / self.experts

    @property
    def tile_rows(self) -> int:
        """Room for most experts' rows in one tile, while that is small."""
        return min(128, max(16, next_power_of_2(max(1, int(1.25 * self.mean_rows)))))

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has rows, with them. It waits for the device, so it is for the references."""
        bounds = itertools.pairwise(self.bounds.tolist())
        return ((expert, slice(first, end)) for expert, (first, end) in enumerate(bounds) if first < end)

    def part(self, experts: slice) -> Routing:
        """For a matmul with only those, which leaves the other rows alone."""
        if (first := experts.start) == 0 and experts.stop >= self.experts:
            return self
        return _tiled(self._replace(bounds=self.bounds[first : experts.stop + 1]))

    def to(self, device: torch.device | str) -> Routing:
        return Routing(*(part.to(device) for part in self))


@jit
def _tiles_kernel(
    tiles_ptr: Pointer,
    bounds_ptr: Pointer,
    count: Index,
    E: Index,
    TILE_ROWS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    e, tile = tl.arange(0, BLOCK_E), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first, end = tl.load(bounds_ptr + e, mask=e < E, other=0), tl.load(bounds_ptr + e + 1, mask=e < E, other=0)
    own = tl.cdiv(end - first, TILE_ROWS)
    place = tile[:, None] - (tl.cumsum(own, 0) - own)[None, :]
    is_owner = (place >= 0) & (place < own[None, :])
    fields = e[None, :], first[None, :] + place * TILE_ROWS, end[None, :]
    for field in tl.static_range(3):
        tl.store(tiles_ptr + 3 * tile + field, tl.sum(tl.where(is_owner, fields[field], 0), 1), mask=tile < count)


def route(choices: Tensor, experts: int, is_sparse: bool = False) -> tuple[Routing, Tensor]:
    """From each token's experts, `[tokens, choices]`. Also returns each row's place among the flattened choices.

    `is_sparse` leaves out the rows of no expert, at the cost of a wait for the device. One row always stays.
    """
    device, count = choices.device, choices.numel()
    chosen, order = choices.flatten().to(torch.int16).sort(stable=True)  # a radix sort, so the narrower the faster
    bounds = torch.searchsorted(chosen, torch.arange(experts + 1, dtype=torch.int16, device=device), out_int32=True)
    numbers = torch.arange(count, dtype=torch.int32, device=device)
    rows = torch.empty_like(numbers).scatter_(0, order, numbers).view(choices.shape)
    order = order[: max(1, int(bounds[-1]))] if is_sparse else order
    return _tiled(Routing(order.int() // choices.shape[1], rows, bounds, bounds.new_empty(0, 3))), order


def _tiled(routing: Routing) -> Routing:
    bounds, count, experts = routing.bounds, len(routing.tokens), routing.experts
    if not uses_triton(bounds.device):
        return routing
    tiles = bounds.new_empty(min(count, count // routing.tile_rows + experts), 3)
    sizes = len(tiles), experts, routing.tile_rows, next_power_of_2(experts), _TILES_AT_ONCE
    launch(_tiles_kernel, (ceil_div(len(tiles), _TILES_AT_ONCE),), tiles, bounds, *sizes)
    return routing._replace(tiles=tiles)


def sum_by_token_reference(values: Tensor, routing: Routing) -> Tensor:
    is_unrouted = routing.rows >= routing.bounds[-1]
    by_token = values[routing.rows.masked_fill(is_unrouted, 0)]
    return by_token.masked_fill_(is_unrouted[..., None], 0).sum(1, dtype=torch.float32).to(values.dtype)


@jit
def _sum_by_token_kernel(
    out_ptr: Pointer,
    values_ptr: Pointer,
    rows_ptr: Pointer,
    bounds_ptr: Pointer,
    E: Index,
    N: Index,
    CHOICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    end, total = tl.load(bounds_ptr + E), tl.zeros((BLOCK_N,), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(rows_ptr + token * CHOICES + choice).to(tl.int64)
        total += tl.load(values_ptr + row * N + n, mask=n < tl.where(row < end, N, 0), other=0.0).to(tl.float32)
    tl.store(out_ptr + token * N + n, total, mask=n < N)


@dispatch(sum_by_token_reference)
def sum_by_token(values: Tensor, routing: Routing) -> Tensor:
    """Of each token's rows, in float32 and in a fixed order."""
    (tokens, choices), N = routing.rows.shape, values.shape[1]
    out, tables = values.new_empty(tokens, N), (routing.rows, routing.bounds, routing.experts)
    launch(
        _sum_by_token_kernel, (tokens, ceil_div(N, _BLOCK_N)), out, values.contiguous(), *tables, N, choices, _BLOCK_N
    )
    return out
