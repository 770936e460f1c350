"""LoRA's first matmul with dropout on its input, and that matmul's two gradients.

    shrunk  = (x * keep) @ A.T            [M, R]
    grad_x += (grad_shrunk @ A) * keep    [M, K]
    grad_A  = grad_shrunk.T @ (x * keep)  [R, K], float32

`keep[m, k]` is a hash of the seed and the position, so neither the mask nor the dropped input is ever stored. The seed
is a one-element int32 tensor. The caller folds the usual factor `1 / (1 - rate)` into LoRA's scale.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2, with_dense_rows

_BLOCK_M, _BLOCK_K = 64, 128
_RANKS_PER_LAUNCH = 32
_ROWS_PER_PARTIAL_SUM = 512


def _threshold(rate: float) -> int:
    return round(rate * 2**24)


def _mix_reference(value: Tensor) -> Tensor:
    """A xorshift-multiply hash of int32. Both factors are odd and below 2**31; products wrap."""
    value = (value ^ ((value >> 16) & 0xFFFF)) * 0x21F0AAAD
    value = (value ^ ((value >> 15) & 0x1FFFF)) * 0x735A2D97
    return value ^ ((value >> 15) & 0x1FFFF)


def keep_mask(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    m, k = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape)
    row_key = _mix_reference(_mix_reference(m) ^ seed)
    return _mix_reference(row_key[:, None] + k * 0x61C88647) & 0xFFFFFF >= _threshold(rate)


def shrink_reference(x: Tensor, A: Tensor, seed: Tensor, rate: float) -> Tensor:
    return (x * keep_mask(x, seed, rate)) @ A.T


def add_grad_x_reference(grad_x: Tensor, grad_shrunk: Tensor, A: Tensor, seed: Tensor, rate: float) -> None:
    grad_x += (grad_shrunk.float() @ A.float()) * keep_mask(grad_x, seed, rate)


def grad_A_reference(x: Tensor, grad_shrunk: Tensor, seed: Tensor, rate: float) -> Tensor:
    return grad_shrunk.T.float() @ (x * keep_mask(x, seed, rate)).float()


@jit
def _mix(value: Block) -> Block:
    value = (value ^ (value >> 16)) * 0x21F0AAAD
    value = (value ^ (value >> 15)) * 0x735A2D97
    return value ^ (value >> 15)


@jit
def _keep(seed_ptr: Pointer, threshold: Index, m: Block, k: Block) -> Block:
    row_key = _mix(_mix(m.to(tl.uint32)) ^ tl.load(seed_ptr).to(tl.uint32))
    return (_mix(row_key[:, None] + k.to(tl.uint32)[None, :] * 0x61C88647) & 0xFFFFFF).to(tl.int32) >= threshold


@jit
def _load(ptr: Pointer, row: Block, column: Block, rows: Index, columns: Index, stride: Index) -> Block:
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    return tl.load(ptr + row.to(tl.int64)[:, None] * stride + column[None, :], mask=inside, other=0.0)


@jit
def _store(ptr: Pointer, row: Block, column: Block, rows: Index, columns: Index, stride: Index, tile: Block) -> None:
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(ptr + row.to(tl.int64)[:, None] * stride + column[None, :], tile, mask=inside)


@jit
def _shrink_kernel(
    x_ptr: Pointer,
    stride_x: Index,
    A_ptr: Pointer,
    shrunk_ptr: Pointer,
    stride_shrunk: Index,
    seed_ptr: Pointer,
    threshold: Index,
    M: Index,
    K: tl.constexpr,
    R: Index,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    m, r = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_R)
    shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for first_k in range(0, K, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)
        x = _load(x_ptr, m, k, M, K, stride_x)
        x = tl.where(_keep(seed_ptr, threshold, m, k), x, tl.zeros_like(x))
        shrunk = tl.dot(x, tl.trans(_load(A_ptr, r, k, R, K, K)), shrunk, input_precision="ieee")
    _store(shrunk_ptr, m, r, M, R, stride_shrunk, shrunk)


@jit
def _add_grad_x_kernel(
    grad_x_ptr: Pointer,
    A_ptr: Pointer,
    grad_shrunk_ptr: Pointer,
    stride_shrunk: Index,
    seed_ptr: Pointer,
    threshold: Index,
    M: Index,
    K: tl.constexpr,
    R: Index,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    m, r = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_R)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    grad_shrunk = _load(grad_shrunk_ptr, m, r, M, R, stride_shrunk)
    term = tl.dot(grad_shrunk, _load(A_ptr, r, k, R, K, K), input_precision="ieee")
    term = tl.where(_keep(seed_ptr, threshold, m, k), term, 0.0)
    _store(grad_x_ptr, m, k, M, K, K, _load(grad_x_ptr, m, k, M, K, K).to(tl.float32) + term)


@jit
def _grad_A_kernel(
    x_ptr: Pointer,
    stride_x: Index,
    partial_ptr: Pointer,
    stride_partial: Index,
    grad_shrunk_ptr: Pointer,
    stride_shrunk: Index,
    seed_ptr: Pointer,
    threshold: Index,
    M: Index,
    K: tl.constexpr,
    R: Index,
    ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    part, r = tl.program_id(0), tl.arange(0, BLOCK_R)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    grad_A = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
    for first_m in range(0, ROWS, BLOCK_M):
        m = part * ROWS + first_m + tl.arange(0, BLOCK_M)
        x = _load(x_ptr, m, k, M, K, stride_x)
        x = tl.where(_keep(seed_ptr, threshold, m, k), x, tl.zeros_like(x))
        grad_shrunk = _load(grad_shrunk_ptr, m, r, M, R, stride_shrunk)
        grad_A = tl.dot(tl.trans(grad_shrunk), x, grad_A, input_precision="ieee")
    _store(partial_ptr + part.to(tl.int64) * stride_partial, r, k, R, K, K, grad_A)


def _rank_slices(rank: int) -> Iterator[tuple[slice, dict[str, int]]]:
    """Cut a large rank into launches whose tiles fit in registers."""
    for first in range(0, rank, _RANKS_PER_LAUNCH):
        R = min(_RANKS_PER_LAUNCH, rank - first)
        block_r = max(16, next_power_of_2(R))  # tl.dot's smallest size
        yield slice(first, first + R), {"R": R, "BLOCK_M": _BLOCK_M, "BLOCK_K": _BLOCK_K, "BLOCK_R": block_r}


@dispatch(shrink_reference)
def shrink(x: Tensor, A: Tensor, seed: Tensor, rate: float) -> Tensor:
    x, A, (M, K) = with_dense_rows(x), A.contiguous(), x.shape
    shrunk = x.new_empty(M, len(A))
    for ranks, sizes in _rank_slices(len(A)):
        arguments = (x.stride(0), A[ranks], shrunk[:, ranks], len(A), seed, _threshold(rate), M, K)
        launch(_shrink_kernel, (ceil_div(M, _BLOCK_M),), x, *arguments, **sizes, num_warps=8, num_stages=2)
    return shrunk


@dispatch(add_grad_x_reference)
def add_grad_x(grad_x: Tensor, grad_shrunk: Tensor, A: Tensor, seed: Tensor, rate: float) -> None:
    assert grad_x.is_contiguous(), "a copy would receive the gradient"
    grad_shrunk, A, (M, K) = grad_shrunk.contiguous(), A.contiguous(), grad_x.shape
    for ranks, sizes in _rank_slices(len(A)):
        arguments = (A[ranks], grad_shrunk[:, ranks], len(A), seed, _threshold(rate), M, K)
        launch(_add_grad_x_kernel, (ceil_div(M, _BLOCK_M), ceil_div(K, _BLOCK_K)), grad_x, *arguments, **sizes)


@dispatch(grad_A_reference)
def grad_A(x: Tensor, grad_shrunk: Tensor, seed: Tensor, rate: float) -> Tensor:
    x, grad_shrunk, (M, K), rank = with_dense_rows(x), grad_shrunk.contiguous(), x.shape, grad_shrunk.shape[1]
    # Partial sums, not atomics: the result must not depend on which program finishes first.
    partial = x.new_empty(ceil_div(M, _ROWS_PER_PARTIAL_SUM), rank, K, dtype=torch.float32)
    for ranks, sizes in _rank_slices(rank):
        operands = (x.stride(0), partial[:, ranks], rank * K, grad_shrunk[:, ranks], rank)
        arguments = (*operands, seed, _threshold(rate), M, K)
        grid = (len(partial), ceil_div(K, _BLOCK_K))
        launch(_grad_A_kernel, grid, x, *arguments, ROWS=_ROWS_PER_PARTIAL_SUM, **sizes, num_stages=2)
    return partial.sum(0)
