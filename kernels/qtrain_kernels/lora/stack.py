"""Gathers the adapters of a group of projections into two matrices, or takes B's gradient apart, in one launch.

A   [R, K]   each adapter's A, one above another
B   [N, R]   each adapter's B times its scale, in the block of its outputs and ranks, and zero elsewhere
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK_WIDE, _BLOCK_R = 128, 16

Place = tuple[slice, slice, float]  # an adapter's outputs, its ranks and its scale


class Factors(NamedTuple):
    A: Tensor
    B: Tensor
    scale: float
    first_output: int
    first_rank: int


def stack_into_reference(A: Tensor, B: Tensor, adapters: Sequence[Factors]) -> None:
    B.zero_()
    for own in adapters:
        ranks = slice(own.first_rank, own.first_rank + len(own.A))
        A[ranks] = own.A
        torch.mul(own.B, own.scale, out=B[own.first_output : own.first_output + len(own.B), ranks])


@jit
def _stack_kernel(
    A_ptr: Pointer,
    B_ptr: Pointer,
    adapters: Pointer,
    K: Index,
    N: Index,
    R: Index,
    BLOCK_WIDE: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    wide = tl.program_id(0) * BLOCK_WIDE + tl.arange(0, BLOCK_WIDE)[:, None]  # along K in A, and along N in B
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]

    A = tl.zeros((BLOCK_WIDE, BLOCK_R), tl.float32)
    B = tl.zeros((BLOCK_WIDE, BLOCK_R), tl.float32)
    for index in tl.static_range(len(adapters)):
        own_A_ptr, own_B_ptr, scale, first_output, first_rank, outputs, rank = adapters[index]
        own_n, own_r = wide - first_output, r - first_rank
        is_own = (own_r >= 0) & (own_r < rank)
        A += tl.load(own_A_ptr + own_r * K + wide, mask=is_own & (wide < K), other=0.0).to(tl.float32)
        in_block = is_own & (own_n >= 0) & (own_n < outputs)
        B += scale * tl.load(own_B_ptr + own_n * rank + own_r, mask=in_block, other=0.0).to(tl.float32)
    tl.store(A_ptr + r * K + wide, A, mask=(r < R) & (wide < K))
    tl.store(B_ptr + wide * R + r, B, mask=(r < R) & (wide < N))


@dispatch(stack_into_reference)
def stack_into(A: Tensor, B: Tensor, adapters: Sequence[Factors]) -> None:
    (R, K), N = A.shape, len(B)
    described = tuple(
        (own.A.contiguous(), own.B.contiguous(), float(own.scale), own.first_output, own.first_rank, *own.B.shape)
        for own in adapters
    )
    grid = ceil_div(max(K, N), _BLOCK_WIDE), ceil_div(R, _BLOCK_R)
    launch(_stack_kernel, grid, A, B, described, K, N, R, BLOCK_WIDE=_BLOCK_WIDE, BLOCK_R=_BLOCK_R)


def unstack_reference(grad_B: Tensor, blocks: Sequence[Place]) -> list[Tensor]:
    """Each adapter's block times its scale, as a contiguous tensor. `grad_B` may have any strides."""
    return [(scale * grad_B[outputs, ranks]).contiguous() for outputs, ranks, scale in blocks]


@jit
def _unstack_kernel(
    grad_ptr: Pointer, stride_n: Index, stride_r: Index, blocks: Pointer, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr
) -> None:
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    for index in tl.static_range(len(blocks)):
        out_ptr, scale, first_output, first_rank, outputs, rank = blocks[index]
        inside = (n < outputs) & (r < rank)
        values = tl.load(grad_ptr + (first_output + n) * stride_n + (first_rank + r) * stride_r, mask=inside)
        tl.store(out_ptr + n * rank + r, scale * values, mask=inside)


@dispatch(unstack_reference)
def unstack(grad_B: Tensor, blocks: Sequence[Place]) -> list[Tensor]:
    shapes = [(outputs.stop - outputs.start, ranks.stop - ranks.start) for outputs, ranks, _ in blocks]
    outs = list(map(grad_B.new_empty, shapes))
    described = tuple(
        (out, float(scale), outputs.start, ranks.start, *shape)
        for out, shape, (outputs, ranks, scale) in zip(outs, shapes, blocks, strict=True)
    )
    N, R = map(max, zip(*shapes, strict=True))
    grid = ceil_div(N, _BLOCK_WIDE), ceil_div(R, _BLOCK_R)
    launch(_unstack_kernel, grid, grad_B, *grad_B.stride(), described, _BLOCK_WIDE, _BLOCK_R)
    return outs
