"""RMSNorm over the last axis, times a gate of the same shape, `[M, D]` or `[..., heads, D]`:

    out = weight * x * inv_rms * silu(gate),        inv_rms = 1 / sqrt(mean(x ** 2) + eps)

The backward pass computes `inv_rms` again, so only the inputs are stored.
"""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.glu import activate
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2, with_dense_rows

_TILE = 2048  # values to a program


def _inv_rms(x: Tensor, eps: float) -> Tensor:
    return (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def gated_norm_reference(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * _inv_rms(wide, eps) * weight * F.silu(gate.float())).to(x.dtype)


def gated_norm_backward_reference(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and `gate`."""
    inv_rms, sigmoid, grad = _inv_rms(x, eps), gate.float().sigmoid(), grad.float() * weight
    unit, silu = x * inv_rms, gate * sigmoid
    grad_unit = grad * silu
    grad_x = (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) * inv_rms
    return grad_x.to(x.dtype), (grad * unit * (sigmoid + silu * (1 - sigmoid))).to(gate.dtype)


@jit
def _load_heads(source: Block, m: Block, d: Block, inside: Block, heads: Index) -> Block:
    pointer, token_stride, head_stride = source
    offset = (m // heads).to(tl.int64) * token_stride + (m % heads).to(tl.int64) * head_stride + d
    return tl.load(pointer + offset, mask=inside, other=0.0).to(tl.float32)


@jit
def _gated_norm_kernel(
    out_ptr: Pointer,
    x_source: Block,
    gate_source: Block,
    weight_ptr: Pointer,
    eps: float,
    M: Index,
    heads: Index,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    m, d = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    offset, inside = m.to(tl.int64) * D + d, (m < M) & (d < D)
    x, gate = _load_heads(x_source, m, d, inside, heads), _load_heads(gate_source, m, d, inside, heads)
    weight = tl.load(weight_ptr + d, mask=d < D, other=0.0).to(tl.float32)

    inv_rms = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / D + eps)
    silu, _ = activate(gate, "silu")
    tl.store(out_ptr + offset, x * inv_rms * weight * silu, mask=inside)


@jit
def _gated_norm_backward_kernel(
    grad_x_ptr: Pointer,
    grad_gate_ptr: Pointer,
    grad_source: Block,
    x_source: Block,
    gate_source: Block,
    weight_ptr: Pointer,
    eps: float,
    M: Index,
    heads: Index,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    m, d = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    offset, inside = m.to(tl.int64) * D + d, (m < M) & (d < D)
    x, gate = _load_heads(x_source, m, d, inside, heads), _load_heads(gate_source, m, d, inside, heads)
    weight = tl.load(weight_ptr + d, mask=d < D, other=0.0).to(tl.float32)
    grad = _load_heads(grad_source, m, d, inside, heads) * weight

    inv_rms = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / D + eps)
    silu, slope = activate(gate, "silu")
    unit, grad_unit = x * inv_rms, grad * silu
    grad_x = (grad_unit - unit * (tl.sum(grad_unit * unit, axis=1, keep_dims=True) / D)) * inv_rms
    tl.store(grad_x_ptr + offset, grad_x, mask=inside)
    tl.store(grad_gate_ptr + offset, grad * unit * slope, mask=inside)


def _run(kernel: object, outputs: list[Tensor], inputs: list[Tensor], weight: Tensor, eps: float) -> None:
    *rows, D = outputs[0].shape
    M, heads, block_d = math.prod(rows), rows[-1] if len(rows) > 1 else 1, next_power_of_2(D)
    by_token = [with_dense_rows(each.reshape(M // heads, heads, D)) for each in inputs]
    sources = [(each, *each.stride()[:2]) for each in by_token]
    block_m = max(1, _TILE // block_d)
    launch(kernel, (ceil_div(M, block_m),), *outputs, *sources, weight.contiguous(), eps, M, heads, D, block_m, block_d)


@dispatch(gated_norm_reference)
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _run(_gated_norm_kernel, [out], [x, gate], weight, eps)
    return out


@dispatch(gated_norm_backward_reference)
def gated_norm_backward(grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    grad_x, grad_gate = x.new_empty(x.shape), gate.new_empty(x.shape)
    _run(_gated_norm_backward_kernel, [grad_x, grad_gate], [grad, x, gate], weight, eps)
    return grad_x, grad_gate
