"""Rotary position embedding, in transformers' layout: channel `i` pairs with channel `i + D/2`.

    x          [B, S, heads, D], any strides
    cos, sin   [B or 1, S, D], whose two halves are equal; with None, x is only copied
    out        x's shape, with each token's heads contiguous and the tokens evenly spaced

A rotation's transpose is its inverse, so `inverse=True` is the backward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2


def rope_reference(x: Tensor, cos: Tensor | None, sin: Tensor | None, out: Tensor, inverse: bool = False) -> Tensor:
    if cos is None or sin is None:
        return out.copy_(x)
    low, high = x.float().chunk(2, dim=-1)
    cos, sin = (table[:, :, None, : low.shape[-1]].float() for table in (cos, -sin if inverse else sin))
    return out.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))


@jit
def _rope_kernel(
    x_ptr: Pointer,
    cos_ptr: Pointer,
    sin_ptr: Pointer,
    out_ptr: Pointer,
    stride_batch: Index,
    stride_position: Index,
    stride_head: Index,
    stride_channel: Index,
    out_stride: Index,
    table_rows: Index,
    length: Index,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS) & (channel < HALF)

    x_ptr += token // length * stride_batch + token % length * stride_position + head * stride_head
    low = tl.load(x_ptr + channel * stride_channel, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(x_ptr + (channel + HALF) * stride_channel, mask=inside, other=0.0).to(tl.float32)
    if cos_ptr is not None:
        table_offset = token % table_rows * (2 * HALF) + channel
        cos = tl.load(cos_ptr + table_offset, mask=channel < HALF, other=0.0).to(tl.float32)
        sin = tl.load(sin_ptr + table_offset, mask=channel < HALF, other=0.0).to(tl.float32)
        if INVERSE:
            sin = -sin
        low, high = low * cos - high * sin, high * cos + low * sin

    out_ptr += token * out_stride + head * (2 * HALF) + channel
    tl.store(out_ptr, low, mask=inside)
    tl.store(out_ptr + HALF, high, mask=inside)


@dispatch(rope_reference)
def rope(x: Tensor, cos: Tensor | None, sin: Tensor | None, out: Tensor, inverse: bool = False) -> Tensor:
    batch, length, heads, head_size = x.shape
    block_heads = min(next_power_of_2(heads), 32)
    launch(
        _rope_kernel,
        (batch * length, ceil_div(heads, block_heads)),
        x,
        *(table if table is None else table.contiguous() for table in (cos, sin)),
        out,
        *x.stride(),
        out.view(batch * length, heads * head_size).stride(0),
        0 if cos is None else len(cos) * length,
        length,
        HEADS=heads,
        HALF=head_size // 2,
        INVERSE=inverse,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=next_power_of_2(head_size // 2),
        num_warps=max(1, block_heads // 8),
    )
    return out
