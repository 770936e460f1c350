"""The product with a group's frozen weights, in either direction. LoRA's term joins it in float32: a small update
would round away against a result that was already rounded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.formats.base import Weight, are_dense, decode_stacked, decode_transposed
from qtrain.formats.quip import Quip
from qtrain.fused.branch import beside
from qtrain.fused.group import Group
from qtrain.layers.chain import chain_backward, chain_forward
from qtrain_kernels.eight_bit.gemm import LowRank
from qtrain_kernels.margin import pad_into, widened

# With more, LoRA's products fill the GPU themselves, and a decode beside them slows both.
_MOST_TOKENS_BESIDE = 2048


class Decoded(NamedTuple):
    """One product with all the weights, decoded as its right operand. Rows below theirs are for LoRA's factor."""

    decode: Callable[[], Tensor]

    def multiply(self, x: Tensor, low_rank: LowRank | None = None, bias: Tensor | None = None) -> Tensor:
        right, K = self.decode(), x.shape[1]
        if low_rank is None:
            return F.linear(x, right[:K].T, bias)
        if (wide := _widened_to_match(x, right)) is None:
            return F.linear(*low_rank, bias).addmm_(x, right[:K])
        pad_into(wide[:, K:], low_rank[0])
        pad_into(right[K:].T, low_rank[1])
        return F.linear(wide, right.T, bias)


class Chained(NamedTuple):
    """A product for each stored matrix, between transforms of its own."""

    chain: Callable[..., Tensor]  # forward or backward
    weights: Sequence[Weight]
    codes: torch.dtype | None

    def multiply(self, x: Tensor, low_rank: LowRank | None = None, bias: Tensor | None = None) -> Tensor:
        return self.chain(x, self.weights, bias if low_rank is None else F.linear(*low_rank, bias), self.codes)


def start_product(
    group: Group, stored: Sequence[Tensor], like: Tensor, codes: torch.dtype | None, is_forward: bool
) -> Decoded | Chained:
    """Call it before LoRA's small products, which the decode may then run beside."""
    weights = group.weights(stored)
    if any(isinstance(form, Quip) for form in group.formats):
        return Chained(chain_forward if is_forward else chain_backward, weights, codes)

    summed, spare_rows = group.formats[0].in_features if is_forward else group.out_features, 0
    if group.terms and not are_dense(weights):  # spare rows would cost those a transposing copy
        spare_rows = group.rank + -(summed + group.rank) % 64  # cuBLAS is 5% slower on a ragged sum
    decode = partial(decode_transposed if is_forward else decode_stacked, weights, like.dtype, spare_rows)
    return Decoded(beside(like.device, decode) if len(like) <= _MOST_TOKENS_BESIDE else decode)


def _widened_to_match(x: Tensor, right: Tensor) -> Tensor | None:
    """Without a margin of its own, `x` is copied only if that costs less than writing the output twice."""
    K = x.shape[1]
    if len(right) == K:
        return None
    wide = widened(x, len(right))
    return F.pad(x, (0, len(right) - K)) if wide is None and right.shape[1] > K else wide
