"""The matmul with a group's frozen weights, in either direction. LoRA's term joins it in float32: a small update
would round away against a result that was already rounded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.formats.base import Weight, are_dense, decode_stacked, decode_transposed
from qtrain.layers.backends import matmul, stands_alone
from qtrain.layers.matmul.per_weight import Linears, backward_one_by_one, forward_one_by_one
from qtrain.layers.matmul.side_stream import on_side_stream
from qtrain.ops.group import LinearGroup
from qtrain_kernels.block_fp8.matmul import BLOCK
from qtrain_kernels.eight_bit.matmul import LowRank
from qtrain_kernels.lora.spare_columns import pad_into, widened

# With more, LoRA's matmuls fill the GPU themselves, and a decode beside them slows both.
_MOST_TOKENS_OVERLAPPED = 2048


class Decoded(NamedTuple):
    """One matmul with all the weights, decoded as its right operand. Rows below theirs are for LoRA's factor."""

    decode: Callable[[], Tensor]

    def matmul(self, x: Tensor, low_rank: LowRank | None = None, bias: Tensor | None = None) -> Tensor:
        right, K = self.decode(), x.shape[1]
        if low_rank is None:
            return F.linear(x, right[:K].T, bias)
        if (wide := _widened_to_match(x, right)) is None:
            return F.linear(*low_rank, bias).addmm_(x, right[:K])
        pad_into(wide[:, K:], low_rank[0])
        pad_into(right[K:].T, low_rank[1])
        return F.linear(wide, right.T, bias)


class OneByOne(NamedTuple):
    """A matmul for each stored matrix."""

    function: Callable[..., Tensor]  # forward or backward
    linears: Linears
    codes: torch.dtype | None

    def matmul(self, x: Tensor, low_rank: LowRank | None = None, bias: Tensor | None = None) -> Tensor:
        return self.function(x, self.linears, bias if low_rank is None else F.linear(*low_rank, bias), self.codes)


class InFp8(NamedTuple):
    """One native matmul with all the weights. Rounding `x` costs more accuracy than adding LoRA's term afterwards."""

    weight: Weight
    backward: bool

    def matmul(self, x: Tensor, low_rank: LowRank | None = None, bias: Tensor | None = None) -> Tensor:
        out = matmul(x, self.weight, "fp8", bias, self.backward)
        return out if low_rank is None else out.addmm_(low_rank[0], low_rank[1].T)


def start_matmul(
    group: LinearGroup, stored: Sequence[Tensor], like: Tensor, codes: torch.dtype | None, is_forward: bool
) -> Decoded | OneByOne | InFp8:
    """Call it before LoRA's small matmuls, which the decode may then run beside."""
    weights, backends = group.weights(stored, like.device), [backend.name for backend in group.backends]
    if set(backends) == {"fp8"} and all(form.out_features % BLOCK == 0 for form in group.formats[:-1]):
        return InFp8(_stacked_blocks(weights), not is_forward)
    if group.one_token or any(map(stands_alone, group.formats, backends)):
        linears = list(zip(weights, backends, strict=True))
        return OneByOne(forward_one_by_one if is_forward else backward_one_by_one, linears, codes)

    summed, spare_rows = group.formats[0].in_features if is_forward else group.out_features, 0
    if group.slices and not are_dense(weights):  # spare rows would cost those a transposing copy
        spare_rows = group.rank + -(summed + group.rank) % 64  # cuBLAS is 5% slower on a ragged sum
    decode = partial(decode_transposed if is_forward else decode_stacked, weights, like.dtype, spare_rows)
    return Decoded(on_side_stream(like.device, decode) if len(like) <= _MOST_TOKENS_OVERLAPPED else decode)


def _stacked_blocks(weights: Sequence[Weight]) -> Weight:
    if len(weights) == 1:
        return weights[0]
    codes, scales = (torch.cat(parts) for parts in zip(*(weight.tensors for weight in weights), strict=True))
    return Weight(replace(weights[0].format, out_features=len(codes)), [codes, scales])


def _widened_to_match(x: Tensor, right: Tensor) -> Tensor | None:
    """Without spare columns of its own, `x` is copied only if that costs less than writing the output twice."""
    K = x.shape[1]
    if len(right) == K:
        return None
    wide = widened(x, len(right))
    return F.pad(x, (0, len(right) - K)) if wide is None and right.shape[1] > K else wide
