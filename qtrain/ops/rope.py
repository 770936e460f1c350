"""Rotary position embedding. Tensors are `[B, S, heads, D]`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qtrain_kernels.lora.spare_columns import empty_with_spare_columns
from qtrain_kernels.rope import rope


class SplitAndRotate(torch.autograd.Function):
    """Takes q, k and v apart, into memory of their own: a view would keep all of `qkv` until the backward pass."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: list[int], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.shape, ctx.heads = qkv.shape, heads
        ctx.save_for_backward(cos, sin)
        parts = zip(qkv.split(heads, dim=2), [(cos, sin), (cos, sin), (None, None)], strict=True)
        return tuple(rope(x, *tables, x.new_empty(x.shape)) for x, tables in parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (cos, sin), (batch, length, heads, head_size) = ctx.saved_tensors, ctx.shape
        grad_qkv = empty_with_spare_columns(grads[0], batch * length, heads * head_size).view(ctx.shape)
        parts = zip(grads, [(cos, sin), (cos, sin), (None, None)], grad_qkv.split(ctx.heads, dim=2), strict=True)
        for grad, tables, out in parts:
            rope(grad, *tables, out, inverse=True)
        return grad_qkv, None, None, None
