"""A depthwise causal convolution along `[B, S, C]`, with a weight `[C, W]`, and SiLU after it if asked.

    out[t] = bias + sum of weight[:, W - 1 - lag] * x[t - lag] for lag < W, where lag <= positions[t]

`positions` `[B, S]` is each token's place in its document, or None if every row is one. The backward pass computes
SiLU's input again, so only x is stored.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.glu import activate
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, with_dense_rows

# A thread holds four channels of a run of tokens, so neighbours in time meet in its registers.
_TILES = {"BLOCK_S": 8, "BLOCK_C": 512, "num_warps": 4}


def _within_reach(x: Tensor, positions: Tensor | None, lag: int) -> Tensor:
    return x if positions is None else x.where(positions[..., None] >= lag, 0)


def causal_conv_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> Tensor:
    length, width = x.shape[1], weight.shape[1]
    padded = F.pad(x.float(), (0, 0, width - 1, 0))
    out = padded.new_zeros(x.shape) if bias is None else padded.new_zeros(x.shape) + bias
    for tap in range(width):
        out = out + _within_reach(padded[:, tap : tap + length], positions, width - 1 - tap) * weight[:, tap]
    return (F.silu(out) if silu else out).to(x.dtype)


def causal_conv_backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> Tensor:
    """Return the gradient of x."""
    length, width, grad = x.shape[1], weight.shape[1], grad.float()
    if silu:
        summed = causal_conv_reference(x.float(), weight, bias, positions, silu=False)
        sigmoid = summed.sigmoid()
        grad = grad * sigmoid * (1 + summed * (1 - sigmoid))
    grad_padded = grad.new_zeros(len(x), width - 1 + length, x.shape[2])
    for tap in range(width):
        grad_padded[:, tap : tap + length] += _within_reach(grad, positions, width - 1 - tap) * weight[:, tap]
    return grad_padded[:, width - 1 :].to(x.dtype).contiguous()


@jit
def _place(S: Index, C: Index, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr) -> Block:
    """This program's row, first token and channels. Runs that overlap start close together, and share the L2 cache."""
    tiles_c, tiles_s = tl.cdiv(C, BLOCK_C), tl.cdiv(S, BLOCK_S)
    run = tl.program_id(0) // tiles_c
    c = tl.program_id(0) % tiles_c * BLOCK_C + tl.arange(0, BLOCK_C)
    return (run // tiles_s).to(tl.int64), run % tiles_s * BLOCK_S, c


@jit
def _inside(t: Index, S: Index, c: Block, C: Index) -> Block:
    return c < tl.where((t >= 0) & (t < S), C, 0)


@jit
def _load_run(
    row_ptr: Pointer, stride: Index, first: Index, S: Index, c: Block, C: Index, COUNT: tl.constexpr
) -> Block:
    """A tuple with a block for each token. Every load comes before the first store, so all are in flight at once."""
    run: Block = ()
    row_ptr += first.to(tl.int64) * stride + c
    for i in tl.static_range(COUNT):
        run += (tl.load(row_ptr, mask=_inside(first + i, S, c, C), other=0),)
        row_ptr += stride
    return run


@jit
def _load_filter(weight_ptr: Pointer, bias_ptr: Pointer, c: Block, C: Index, W: tl.constexpr) -> Block:
    """The weights by lag, and the bias."""
    weights: Block = ()
    for lag in tl.static_range(W):
        weights += (tl.load(weight_ptr + c * W + (W - 1 - lag), mask=c < C, other=0.0).to(tl.float32),)
    bias = tl.zeros_like(weights[0])
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + c, mask=c < C, other=0.0).to(tl.float32)
    return weights, bias


@jit
def _load_positions(positions_ptr: Pointer, b: Index, first: Index, S: Index, COUNT: tl.constexpr) -> Block:
    positions: Block = ()
    if positions_ptr is not None:
        positions = _load_run(positions_ptr + b * S, 1, first, S, 0, 1, COUNT)
    return positions


@jit
def _add_tap(total: Block, weight: Block, x: Block, positions: Block, i: tl.constexpr, lag: tl.constexpr) -> Block:
    """Add the product, unless it reaches from token i into an earlier document."""
    added = total + weight * x.to(tl.float32)
    if len(positions) > 0 and lag > 0:
        added = tl.where(positions[i] >= lag, added, total)
    return added


@jit
def _convolve(x: Block, weights: Block, total: Block, positions: Block, i: tl.constexpr, W: tl.constexpr) -> Block:
    """Token i's sum, from a run of x that starts W - 1 tokens early."""
    for lag in tl.static_range(W):
        total = _add_tap(total, weights[lag], x[i + W - 1 - lag], positions, i, lag)
    return total


@jit
def _causal_conv_kernel(
    x_ptr: Pointer,
    x_stride_b: Index,
    x_stride_s: Index,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    positions_ptr: Pointer,
    out_ptr: Pointer,
    S: Index,
    C: Index,
    W: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    b, first, c = _place(S, C, BLOCK_S, BLOCK_C)
    x = _load_run(x_ptr + b * x_stride_b, x_stride_s, first - (W - 1), S, c, C, BLOCK_S + W - 1)
    positions = _load_positions(positions_ptr, b, first, S, BLOCK_S)
    weights, bias = _load_filter(weight_ptr, bias_ptr, c, C, W)

    out_ptr += (b * S + first) * C + c
    for i in tl.static_range(BLOCK_S):
        out = _convolve(x, weights, bias, positions, i, W)
        if SILU:
            out, _ = activate(out, "silu")
        tl.store(out_ptr + i * C, out, mask=_inside(first + i, S, c, C))


@jit
def _causal_conv_backward_kernel(
    grad_ptr: Pointer,
    grad_stride_b: Index,
    grad_stride_s: Index,
    x_ptr: Pointer,
    x_stride_b: Index,
    x_stride_s: Index,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    positions_ptr: Pointer,
    grad_x_ptr: Pointer,
    S: Index,
    C: Index,
    W: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    b, first, c = _place(S, C, BLOCK_S, BLOCK_C)
    grads = _load_run(grad_ptr + b * grad_stride_b, grad_stride_s, first, S, c, C, BLOCK_S + W - 1)
    if SILU:
        x = _load_run(x_ptr + b * x_stride_b, x_stride_s, first - (W - 1), S, c, C, BLOCK_S + 2 * (W - 1))
    positions = _load_positions(positions_ptr, b, first, S, BLOCK_S + W - 1)
    weights, bias = _load_filter(weight_ptr, bias_ptr, c, C, W)

    grad_x_ptr += (b * S + first) * C + c
    grad_sums: Block = ()
    for i in tl.static_range(BLOCK_S + W - 1):
        grad = grads[i].to(tl.float32)
        if SILU:
            _, slope = activate(_convolve(x, weights, bias, positions, i, W), "silu")
            grad *= slope
        grad_sums += (grad,)

        if i >= W - 1:  # token i is the last to read the one W - 1 before it
            grad_x = tl.zeros_like(grad)
            for lag in tl.static_range(W):
                grad_x = _add_tap(grad_x, weights[lag], grad_sums[i - (W - 1) + lag], positions, i - (W - 1) + lag, lag)
            tl.store(grad_x_ptr + (i - (W - 1)) * C, grad_x, mask=_inside(first + i - (W - 1), S, c, C))


def _run(
    kernel: object, inputs: list[Tensor], weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> Tensor:
    B, S, C = inputs[-1].shape
    out = inputs[-1].new_empty(B, S, C)
    strided: list[Pointer] = [each for rows in map(with_dense_rows, inputs) for each in (rows, *rows.stride()[:2])]
    filters = weight.contiguous(), None if bias is None else bias.contiguous()
    grid = (B * ceil_div(S, _TILES["BLOCK_S"]) * ceil_div(C, _TILES["BLOCK_C"]),)
    launch(kernel, grid, *strided, *filters, positions, out, S, C, weight.shape[1], silu, **_TILES)
    return out


@dispatch(causal_conv_reference)
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool) -> Tensor:
    return _run(_causal_conv_kernel, [x], weight, bias, positions, silu)


@dispatch(causal_conv_backward_reference)
def causal_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, silu: bool
) -> Tensor:
    return _run(_causal_conv_backward_kernel, [grad, x], weight, bias, positions, silu)
