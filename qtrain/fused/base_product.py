"""The product with a group's frozen weights, in either direction. LoRA's term joins it in float32: a small update
would round away against a result that was already rounded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.formats.base import Weight, decode_transposed
from qtrain.formats.quip import Quip
from qtrain.fused.branch import beside
from qtrain.fused.group import Group
from qtrain.layers.chain import chain_backward, chain_forward
from qtrain_kernels.eight_bit.gemm import LowRank

# With more, LoRA's products fill the GPU themselves, and a decode beside them slows both.
_MOST_TOKENS_BESIDE = 2048


class Decoded(NamedTuple):
    """One product, with the weights decoded side by side."""

    transposed: Callable[[], Tensor]

    def forward(self, x: Tensor, low_rank: LowRank | None, bias: Tensor | None) -> Tensor:
        transposed = self.transposed()
        if low_rank is None:
            return F.linear(x, transposed.T, bias)
        down, B = low_rank
        if not len(spare := transposed[x.shape[1] :]):
            return F.linear(down, B, bias).addmm_(x, transposed)
        margin = (0, len(spare) - B.shape[1])
        spare.copy_(F.pad(B, margin).T)
        return F.linear(torch.cat([x, F.pad(down, margin)], dim=1), transposed.T, bias)

    def backward(self, grad: Tensor, addend: Tensor | None = None) -> Tensor:
        return grad @ self.transposed().T if addend is None else addend.addmm_(grad, self.transposed().T)


class Chained(NamedTuple):
    """A product for each stored matrix, between transforms of its own."""

    weights: Sequence[Weight]
    codes: torch.dtype | None

    def forward(self, x: Tensor, low_rank: LowRank | None, bias: Tensor | None) -> Tensor:
        return chain_forward(x, self.weights, bias if low_rank is None else F.linear(*low_rank, bias), self.codes)

    def backward(self, grad: Tensor, addend: Tensor | None = None) -> Tensor:
        return chain_backward(grad, self.weights, addend, self.codes)


def start_product(
    group: Group, stored: Sequence[Tensor], like: Tensor, codes: torch.dtype | None, is_forward: bool
) -> Decoded | Chained:
    """Call it before LoRA's small products, which the decode may then run beside."""
    if any(isinstance(form, Quip) for form in group.formats):
        return Chained(group.weights(stored), codes)
    decode = partial(decode_transposed, group.weights(stored), like.dtype, _spare_rows(group) if is_forward else 0)
    return Decoded(beside(like.device, decode) if len(like) <= _MOST_TOKENS_BESIDE else decode)


def _spare_rows(group: Group) -> int:
    """Where the output is wider than the input, LoRA's term becomes part of the large product: copying the input
    beside `down` costs less than writing the output twice."""
    K = group.formats[0].in_features
    if not group.terms or group.out_features <= K:
        return 0
    return group.rank + -(K + group.rank) % 64  # cuBLAS is 5% slower on a ragged sum
