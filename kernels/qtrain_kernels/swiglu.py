"""SwiGLU: `silu(gate) * up`, over one `[M, 2 * K]` tensor that holds each row's gate and then its up values.

The backward pass reads both halves anyway, so it also returns the activation, which then need not be stored. That takes
the place of the incoming gradient in memory.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK_K = 1024


def swiglu_reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def swiglu_backward_reference(grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and the activation."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    grad_gate_up = torch.cat([grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu], dim=-1)
    return grad_gate_up.to(gate_up.dtype), grad.copy_(silu * up)


@jit
def _sigmoid(x: Block) -> Block:
    """`tl.sigmoid` in half the instructions: its exponential and its division both guard against denormals."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@jit
def activation_at(gate_up_ptr: Pointer, m: Block, k: Block, K: Index, inside: Block) -> Block:
    gate = tl.load(gate_up_ptr + 2 * m * K + k, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + (2 * m + 1) * K + k, mask=inside, other=0.0).to(tl.float32)
    return gate * _sigmoid(gate) * up


@jit
def factors_at(gate_ptr: Pointer, up_ptr: Pointer, inside: Block) -> Block:
    """Return up, silu(gate) and its slope. Callers share these offsets with their stores, or registers would spill."""
    gate = tl.load(gate_ptr, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr, mask=inside, other=0.0).to(tl.float32)
    sigmoid = _sigmoid(gate)
    silu = gate * sigmoid
    return up, silu, sigmoid + silu * (1 - sigmoid)


@jit
def _swiglu_kernel(gate_up_ptr: Pointer, out_ptr: Pointer, K: Index, BLOCK_K: tl.constexpr) -> None:
    tiles_k = tl.cdiv(K, BLOCK_K)
    m = (tl.program_id(0) // tiles_k).to(tl.int64)
    k = tl.program_id(0) % tiles_k * BLOCK_K + tl.arange(0, BLOCK_K)
    tl.store(out_ptr + m * K + k, activation_at(gate_up_ptr, m, k, K, k < K), mask=k < K)


@jit
def _swiglu_backward_kernel(
    grad_ptr: Pointer,
    gate_up_ptr: Pointer,
    grad_gate_up_ptr: Pointer,
    K: Index,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_k = tl.cdiv(K, BLOCK_K)
    m = (tl.program_id(0) // tiles_k).to(tl.int64)
    k = tl.program_id(0) % tiles_k * BLOCK_K + tl.arange(0, BLOCK_K)
    gate_offset, up_offset = 2 * m * K + k, (2 * m + 1) * K + k

    grad = tl.load(grad_ptr + m * K + k, mask=k < K, other=0.0).to(tl.float32)
    up, silu, slope = factors_at(gate_up_ptr + gate_offset, gate_up_ptr + up_offset, k < K)
    tl.store(grad_gate_up_ptr + gate_offset, grad * up * slope, mask=k < K)
    tl.store(grad_gate_up_ptr + up_offset, grad * silu, mask=k < K)
    tl.store(grad_ptr + m * K + k, silu * up, mask=k < K)


@dispatch(swiglu_reference)
def swiglu(gate_up: Tensor) -> Tensor:
    M, K = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(M, K)
    launch(_swiglu_kernel, (M * ceil_div(K, _BLOCK_K),), gate_up.contiguous(), out, K, BLOCK_K=_BLOCK_K)
    return out


@dispatch(swiglu_backward_reference)
def swiglu_backward(grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    M, K = grad.shape
    grad, grad_gate_up = grad.contiguous(), gate_up.new_empty(M, 2 * K)
    tensors = (grad, gate_up.contiguous(), grad_gate_up)
    launch(_swiglu_backward_kernel, (M * ceil_div(K, _BLOCK_K),), *tensors, K, BLOCK_K=_BLOCK_K)
    return grad_gate_up, grad
