"""The gated linear unit, `f(gate) * up`, over one `[M, 2 * K]` tensor: in each row the gate and then the up values.

`activation` names `f`. The backward pass reads both halves anyway, so it also returns the product, which then need not
be stored. That takes the place of the incoming gradient in memory.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
}
_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "gelu": torch.ops.aten.gelu_backward,
}
_BLOCK_K = 1024


def glu_reference(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (ACTIVATIONS[activation](gate) * up).to(gate_up.dtype)


def glu_backward_reference(grad: Tensor, gate_up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and the product."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    activated = ACTIVATIONS[activation](gate)
    grad_gate_up = torch.cat([_BACKWARD[activation](grad * up, gate), grad * activated], dim=-1)
    return grad_gate_up.to(gate_up.dtype), grad.copy_(activated * up)


@jit
def _sigmoid(x: Block) -> Block:
    """`tl.sigmoid` in half the instructions: its exponential and its division both guard against denormals."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@jit
def activate(x: Block, ACTIVATION: tl.constexpr) -> Block:
    """Return the value and the slope. Each activation is `x` times a share that rises from 0 to 1."""
    if ACTIVATION == "silu":
        share = _sigmoid(x)
        value = x * share
        slope = share + value * (1 - share)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        linear: tl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi)
        cubic: tl.constexpr = 0.044715 * linear
        share = _sigmoid(x * (linear + cubic * (x * x)))
        value = x * share
        slope = share + value * (1 - share) * (linear + 3 * cubic * (x * x))
    else:
        tl.static_assert(ACTIVATION == "gelu")
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * share
        slope = share + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)  # the normal density
    return value, slope


@jit
def product_at(gate_up_ptr: Pointer, m: Block, k: Block, K: Index, inside: Block, ACTIVATION: tl.constexpr) -> Block:
    gate = tl.load(gate_up_ptr + 2 * m * K + k, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + (2 * m + 1) * K + k, mask=inside, other=0.0).to(tl.float32)
    activated, _ = activate(gate, ACTIVATION)
    return activated * up


@jit
def factors_at(gate_ptr: Pointer, up_ptr: Pointer, inside: Block, ACTIVATION: tl.constexpr) -> Block:
    """Return up, f(gate) and its slope. Callers share these offsets with their stores, or registers would spill."""
    gate = tl.load(gate_ptr, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr, mask=inside, other=0.0).to(tl.float32)
    activated, slope = activate(gate, ACTIVATION)
    return up, activated, slope


@jit
def _glu_kernel(
    gate_up_ptr: Pointer, out_ptr: Pointer, K: Index, ACTIVATION: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    tiles_k = tl.cdiv(K, BLOCK_K)
    m = (tl.program_id(0) // tiles_k).to(tl.int64)
    k = tl.program_id(0) % tiles_k * BLOCK_K + tl.arange(0, BLOCK_K)
    tl.store(out_ptr + m * K + k, product_at(gate_up_ptr, m, k, K, k < K, ACTIVATION), mask=k < K)


@jit
def _glu_backward_kernel(
    grad_ptr: Pointer,
    gate_up_ptr: Pointer,
    grad_gate_up_ptr: Pointer,
    K: Index,
    ACTIVATION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_k = tl.cdiv(K, BLOCK_K)
    m = (tl.program_id(0) // tiles_k).to(tl.int64)
    k = tl.program_id(0) % tiles_k * BLOCK_K + tl.arange(0, BLOCK_K)
    gate_offset, up_offset = 2 * m * K + k, (2 * m + 1) * K + k

    grad = tl.load(grad_ptr + m * K + k, mask=k < K, other=0.0).to(tl.float32)
    up, activated, slope = factors_at(gate_up_ptr + gate_offset, gate_up_ptr + up_offset, k < K, ACTIVATION)
    tl.store(grad_gate_up_ptr + gate_offset, grad * up * slope, mask=k < K)
    tl.store(grad_gate_up_ptr + up_offset, grad * activated, mask=k < K)
    tl.store(grad_ptr + m * K + k, activated * up, mask=k < K)


@dispatch(glu_reference)
def glu(gate_up: Tensor, activation: str) -> Tensor:
    M, K = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(M, K)
    launch(_glu_kernel, (M * ceil_div(K, _BLOCK_K),), gate_up.contiguous(), out, K, activation, BLOCK_K=_BLOCK_K)
    return out


@dispatch(glu_backward_reference)
def glu_backward(grad: Tensor, gate_up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    M, K = grad.shape
    grad, grad_gate_up = grad.contiguous(), gate_up.new_empty(M, 2 * K)
    tensors = (grad, gate_up.contiguous(), grad_gate_up)
    launch(_glu_backward_kernel, (M * ceil_div(K, _BLOCK_K),), *tensors, K, activation, BLOCK_K=_BLOCK_K)
    return grad_gate_up, grad
