"""How the kernels cut attention into tiles, and what they all do with one."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from qtrain_kernels.runtime import Block, Index, Pointer, constant, describe, gpu_info, jit, tl
from qtrain_kernels.sizes import next_power_of_2, with_dense_rows

LOG2_E = constant(math.log2(math.e))


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return {"BLOCK_M": self.queries, "BLOCK_N": self.keys, "STAGES": self.stages, "num_warps": self.warps}


class Tilings(NamedTuple):
    forward: Tiling
    grad_q: Tiling
    grad_k: Tiling
    grad_v: Tiling | None = None  # None if registers hold its sum beside that of grad_k, and one launch makes both


# By the widest heads that they serve. Hopper has 227 KB of shared memory, and the least of the others 99.
HOPPER = {
    64: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(32, 128, 8, 3)),
    256: Tilings(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3), Tiling(64, 64, 8, 2)),
    512: Tilings(Tiling(64, 32, 8, 2), Tiling(64, 16, 8, 3), Tiling(16, 64, 8, 3), Tiling(32, 64, 8, 2)),
}
OTHERS = {
    128: Tilings(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2)),
    256: Tilings(Tiling(64, 32, 8, 2), Tiling(64, 16, 4, 2), Tiling(32, 32, 8, 2)),
    512: Tilings(Tiling(32, 16, 8, 2), Tiling(16, 16, 4, 2), Tiling(16, 16, 8, 2)),
}
FLOAT32 = {256: Tilings(Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1))}  # without tensor cores


def tilings_for(q: Tensor, v: Tensor) -> Tilings | None:
    """None where no tile would fit."""
    gpu = gpu_info(q.device)
    if gpu.capability < (8, 0) or q.element_size() > 4:
        return None
    table = FLOAT32 if q.element_size() == 4 else HOPPER if gpu.is_hopper else OTHERS
    return next((tilings for widest, tilings in table.items() if max(q.shape[3], v.shape[3]) <= widest), None)


def head_sizes(q: Tensor, v: Tensor) -> dict[str, int]:
    assert q.shape[:2] == v.shape[:2] and q.shape[2] % v.shape[2] == 0
    counts = {"HEADS": q.shape[2], "GROUP": q.shape[2] // v.shape[2]}
    return {**counts, "D": q.shape[3], "DV": v.shape[3], "BLOCK_D": _tile_width(q), "BLOCK_DV": _tile_width(v)}


def _tile_width(x: Tensor) -> int:
    return max(16, next_power_of_2(x.shape[3]))


def source(x: Tensor, tokens: int) -> Any:
    """`x` as `load_tile` takes it: a descriptor where one can serve, and else a pointer with its strides."""
    x = with_dense_rows(x).transpose(1, 2)
    is_aligned = x.data_ptr() % 16 == 0 and all(step and step * x.element_size() % 16 == 0 for step in x.stride()[:3])
    if is_aligned and gpu_info(x.device).is_hopper:
        return describe(x, 1, 1, tokens, _tile_width(x))
    return x, *x.stride()[:3]


@jit
def load_tile(
    x: Pointer,
    row: Index,
    head: Index,
    first: Index,
    length: Index,
    TOKENS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> Block:
    """One head of some tokens, with zeros past the edges."""
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([row, head, first, 0]).reshape(TOKENS, BLOCK_D)
    else:
        token, channel = tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK_D)[None, :]
        corner = x[0] + tl.cast(row, tl.int64) * x[1] + tl.cast(head, tl.int64) * x[2] + tl.cast(first, tl.int64) * x[3]
        is_inside = (token < length - first) & (channel < D)
        tile = tl.load(corner + (token.to(tl.int64) * x[3] + channel), mask=is_inside, other=0.0)
    return tile


@jit
def store_tile(
    x_ptr: Pointer,
    tile: Block,
    row: Index,
    head: Index,
    tokens: Block,
    length: Index,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Into a contiguous `[B, S, HEADS, D]`."""
    channel = tl.arange(0, tile.shape[1])[None, :]
    x_ptr += ((row.to(tl.int64) * length + tokens[:, None]) * HEADS + head) * D + channel
    tl.store(x_ptr, tile, mask=(tokens[:, None] < length) & (channel < D))


@jit
def logits_of(a: Block, b: Block, scale: Index, softcap: Index) -> tuple[Block, Block]:
    """Each row of `a` against each of `b`, in base 2; and the slope of the cap there."""
    products = tl.dot(a, tl.trans(b), input_precision="ieee")
    if softcap is None:
        logits, slope = products * (scale * LOG2_E), 1.0
    else:
        # The hardware's tanh has 11 bits, too few once a cap of 50 has multiplied it.
        tanh = 1 - 2 / (tl.exp2(products * (2 * LOG2_E * scale / softcap)) + 1)
        logits, slope = tanh * (softcap * LOG2_E), 1 - tanh * tanh
    return logits, slope
