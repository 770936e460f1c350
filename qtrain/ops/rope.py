"""Rotary position embedding. The tables `cos` and `sin` are `[B or 1, S, T]`, and get no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.first_order import first_order
from qtrain_kernels.lora.spare_columns import empty_with_spare_columns
from qtrain_kernels.rope import RopeLayout, rope

__all__ = ["RopeLayout", "SplitAndRotate", "rotate"]


def rotate(xs: Sequence[Tensor], cos: Tensor, sin: Tensor, layout: RopeLayout, heads_axis: int) -> tuple[Tensor, ...]:
    """Rotate q, or q and k: `[B, S, heads, D]` if `heads_axis` is 2, `[B, heads, S, D]` if it is 1. The results keep
    their shapes and dtypes, and are dense in the first of those orders."""
    table = cos.shape
    q, k = [(shape[0], shape[3 - heads_axis], shape[3]) for shape in (xs[0].shape, xs[-1].shape)]
    is_aligned = len(xs) <= 2 and q == k and table[:-1] in ((1, q[1]), q[:2]) and sin.shape == table
    if not (is_aligned and layout.fits(q[2], table[2])):  # the kernel would read past their ends
        shapes = [list(tensor.shape) for tensor in (*xs, cos, sin)]
        raise QtrainError(f"{layout} cannot rotate {shapes[:-2]} by the tables {shapes[-2:]}")
    return _Rotate.apply(cos, sin, layout, heads_axis, *xs)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cos: Tensor, sin: Tensor, layout: RopeLayout, heads_axis: int, *xs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.layout, ctx.heads_axis = layout, heads_axis
        ctx.save_for_backward(cos, sin)
        return _rotated(cos, sin, xs, layout, heads_axis)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, None, None, *_rotated(cos, sin, grads, ctx.layout, ctx.heads_axis, transpose=True)


class SplitAndRotate(torch.autograd.Function):
    """Takes q, k and v out of `[B, S, heads, D]`, into memory of their own: a view would keep all of `qkv` until the
    backward pass. The rotation is Llama's."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: list[int], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.shape, ctx.heads, ctx.layout = qkv.shape, heads, RopeLayout(qkv.shape[3] // 2, "halves", "halves", "halves")
        ctx.save_for_backward(cos, sin)
        return _rotated(cos, sin, qkv.split_with_sizes(heads, 2), ctx.layout, 2)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (cos, sin), (batch, length, heads, head_size) = ctx.saved_tensors, ctx.shape
        grad_qkv = empty_with_spare_columns(grads[0], batch * length, heads * head_size).view(ctx.shape)
        rope(cos, sin, grads, grad_qkv.split_with_sizes(ctx.heads, 2), ctx.layout, 2, transpose=True)
        return grad_qkv, None, None, None


def _rotated(
    cos: Tensor, sin: Tensor, xs: Sequence[Tensor], layout: RopeLayout, heads_axis: int, transpose: bool = False
) -> tuple[Tensor, ...]:
    outs = tuple([x.new_empty(x.shape) if heads_axis == 2 else _empty_by_token(x) for x in xs])
    rope(cos, sin, xs, outs, layout, heads_axis, transpose)
    return outs


def _empty_by_token(x: Tensor) -> Tensor:
    _, heads, length, head_size = shape = x.shape
    return x.new_empty_strided(shape, (length * heads * head_size, head_size, heads * head_size, 1))
