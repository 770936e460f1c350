"""The experts' gated linear unit, times each row's routing weight. Applied here, where rows are narrowest, that weight
gets its gradient without the experts' outputs.

    g, u   = min(gate, limit), clamp(up, -limit, limit)
    out[m] = weights[m] * f(sharpness * g) / sharpness * (u + offset)
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.glu import ACTIVATIONS, activate
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK_M, _BLOCK_K = 4, 256


class Glu(NamedTuple):
    """All but the first are for gpt-oss and its like."""

    activation: str
    is_interleaved: bool = False  # gate and up alternate, and are not halves
    limit: float | None = None
    sharpness: float = 1.0
    offset: float = 0.0

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = (gate_up[:, 0::2], gate_up[:, 1::2]) if self.is_interleaved else gate_up.chunk(2, dim=1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return ACTIVATIONS[self.activation](self.sharpness * gate) / self.sharpness * (up + self.offset)


def weighted_glu_reference(gate_up: Tensor, weights: Tensor, glu: Glu) -> Tensor:
    return (glu(gate_up.float()) * weights[:, None]).to(gate_up.dtype)


def weighted_glu_backward_reference(gate_up: Tensor, weights: Tensor, glu: Glu, grad: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # none of a caller's
        inputs = [x.detach().float().requires_grad_() for x in (gate_up, weights)]
        grads = torch.autograd.grad(weighted_glu_reference(inputs[0], inputs[1], glu), inputs, grad.float())
    return grads[0].to(gate_up.dtype), grads[1].to(weights.dtype)


@jit
def _load_pair(
    rows_ptr: Pointer, is_row: Block, first: Index, K: Index, GLU: tl.constexpr, BLOCK: tl.constexpr
) -> Block:
    if GLU[1]:
        k = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(rows_ptr + k, mask=is_row & (k < 2 * K), other=0.0)
        gate, up = tl.split(tl.reshape(both, (both.shape[0], BLOCK, 2)))
    else:
        k = first + tl.arange(0, BLOCK)[None, :]
        gate = tl.load(rows_ptr + k, mask=is_row & (k < K), other=0.0)
        up = tl.load(rows_ptr + K + k, mask=is_row & (k < K), other=0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@jit
def _store_pair(
    rows_ptr: Pointer, gate: Block, up: Block, is_row: Block, first: Index, K: Index, GLU: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = gate.shape[1]
    if GLU[1]:
        k = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        tl.store(rows_ptr + k, tl.reshape(tl.join(gate, up), (gate.shape[0], 2 * BLOCK)), mask=is_row & (k < 2 * K))
    else:
        k = first + tl.arange(0, BLOCK)[None, :]
        tl.store(rows_ptr + k, gate, mask=is_row & (k < K))
        tl.store(rows_ptr + K + k, up, mask=is_row & (k < K))


@jit
def _factors(gate: Block, up: Block, GLU: tl.constexpr) -> Block:
    """The product's two, and their slopes."""
    ACTIVATION: tl.constexpr = GLU[0]
    LIMIT: tl.constexpr = GLU[2]
    if LIMIT is None:
        activated, slope = activate(gate * GLU[3], ACTIVATION)
        up_slope = 1.0
    else:  # by `where`, since a minimum would drop a NaN
        activated, slope = activate(tl.where(gate > LIMIT, LIMIT, gate) * GLU[3], ACTIVATION)
        slope, up_slope = tl.where(gate > LIMIT, 0.0, slope), tl.where(tl.abs(up) > LIMIT, 0.0, 1.0)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return activated * (1 / GLU[3]), up + GLU[4], slope, up_slope


@jit
def _weighted_glu_kernel(
    gate_up_ptr: Pointer,
    weights_ptr: Pointer,
    out_ptr: Pointer,
    M: Index,
    K: Index,
    GLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    weight = tl.load(weights_ptr + m, mask=m < M, other=0.0).to(tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, :]
        gate, up = _load_pair(gate_up_ptr + 2 * m * K, m < M, first, K, GLU, BLOCK_K)
        activated, up, _, _ = _factors(gate, up, GLU)
        tl.store(out_ptr + m * K + k, weight * activated * up, mask=(m < M) & (k < K))


@jit
def _weighted_glu_backward_kernel(
    gate_up_ptr: Pointer,
    weights_ptr: Pointer,
    grad_ptr: Pointer,
    grad_gate_up_ptr: Pointer,
    grad_weights_ptr: Pointer,
    M: Index,
    K: Index,
    GLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    weight = tl.load(weights_ptr + m, mask=m < M, other=0.0).to(tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, :]
        grad = tl.load(grad_ptr + m * K + k, mask=(m < M) & (k < K), other=0.0).to(tl.float32)
        gate, up = _load_pair(gate_up_ptr + 2 * m * K, m < M, first, K, GLU, BLOCK_K)
        activated, up, slope, up_slope = _factors(gate, up, GLU)
        sums += grad * activated * up
        grad *= weight
        _store_pair(grad_gate_up_ptr + 2 * m * K, grad * slope * up, grad * activated * up_slope, m < M, first, K, GLU)
    tl.store(grad_weights_ptr + m, tl.sum(sums, 1)[:, None], mask=m < M)


def _launch(kernel: object, glu: Glu, gate_up: Tensor, *tensors: Tensor) -> None:
    M, K = len(gate_up), gate_up.shape[1] // 2
    tensors = tuple(x.contiguous() for x in (gate_up, *tensors))
    launch(kernel, (ceil_div(M, _BLOCK_M),), *tensors, M, K, GLU=tuple(glu), BLOCK_M=_BLOCK_M, BLOCK_K=_BLOCK_K)


@dispatch(weighted_glu_reference)
def weighted_glu(gate_up: Tensor, weights: Tensor, glu: Glu) -> Tensor:
    _launch(_weighted_glu_kernel, glu, gate_up, weights, out := gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2))
    return out


@dispatch(weighted_glu_backward_reference)
def weighted_glu_backward(gate_up: Tensor, weights: Tensor, glu: Glu, grad: Tensor) -> tuple[Tensor, Tensor]:
    grads = gate_up.new_empty(gate_up.shape), weights.new_empty(weights.shape)
    _launch(_weighted_glu_backward_kernel, glu, gate_up, weights, grad, *grads)
    return grads
