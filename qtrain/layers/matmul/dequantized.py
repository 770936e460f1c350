"""Decode, multiply, discard: one cuBLAS matmul with all the weights, and LoRA's factor in spare rows below them.

Decoding costs little next to the matmul. An input with no spare columns, as before `o_proj`, is copied only if the
output is wider. Otherwise, and beside dense weights, LoRA's term is written first and the matmul adds to it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from qtrain.formats.base import are_dense, decode_stacked, decode_transposed
from qtrain.layers.matmul.base import Matmul, Started, addmm
from qtrain.layers.matmul.side_stream import on_side_stream
from qtrain_kernels.eight_bit.matmul import LowRank
from qtrain_kernels.lora.spare_columns import pad_into, widened

# With more, LoRA's matmuls fill the GPU themselves, and a decode beside them slows both.
_MOST_TOKENS_OVERLAPPED = 2048


class Dequantized(Matmul):
    def start(self, stored: Sequence[Tensor], like: Tensor, backward: bool, rank: int = 0) -> Started:
        weights, spare_rows = self.weights(stored, like.device), 0
        if rank and not are_dense(weights):  # spare rows would cost those a transposing copy
            summed = self.out_features if backward else self.formats[0].in_features
            spare_rows = rank + -(summed + rank) % 64  # cuBLAS is 5% slower on a ragged sum
        decode = partial(decode_stacked if backward else decode_transposed, weights, like.dtype, spare_rows)
        overlaps = rank and len(like) <= _MOST_TOKENS_OVERLAPPED
        return partial(_matmul, on_side_stream(like.device, decode) if overlaps else decode)


def _matmul(
    decode: Callable[[], Tensor], x: Tensor, low_rank: LowRank | None = None, bias: Tensor | None = None
) -> Tensor:
    right, K = decode(), x.shape[1]
    if low_rank is None:
        return addmm(x, right[:K], bias)
    if (wide := _widened_to_match(x, right)) is None:
        return F.linear(*low_rank, bias).addmm_(x, right[:K])
    pad_into(wide[:, K:], low_rank[0], right[K:].T, low_rank[1])
    return addmm(wide, right, bias)


def _widened_to_match(x: Tensor, right: Tensor) -> Tensor | None:
    """Without spare columns of its own, `x` is copied only if that costs less than writing the output twice."""
    K = x.shape[1]
    if len(right) == K:
        return None
    wide = widened(x, len(right))
    return F.pad(x, (0, len(right) - K)) if wide is None and right.shape[1] > K else wide
