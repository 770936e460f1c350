"""A matmul for each stored matrix: for few rows, a format's native matmul, or a back end that shares none."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from qtrain.formats.base import Weight, add_into, decode_stacked, decode_transposed
from qtrain.layers.matmul.base import Matmul, Started, addmm
from qtrain_kernels.eight_bit.matmul import LowRank
from qtrain_kernels.few_rows import few_rows_matmul
from qtrain_kernels.runtime import uses_triton

# Of `x`, a weight, `backward`, an addend and `out`. The addend is a row or a matrix, and may be `out`.
OneMatmul = Callable[[Tensor, Weight, bool, Tensor | None, Tensor | None], Tensor]
Parts = Sequence[tuple[OneMatmul, Weight, slice]]  # each with its columns of the output


class Run(NamedTuple):
    """Neighbouring weights that multiply alike."""

    length: int
    function: OneMatmul
    join: Callable[[Sequence[Weight]], Sequence[Weight]]


@dataclass
class PerWeight(Matmul):
    runs: Sequence[Run]
    adds_lora_last: bool  # where rounding `x` costs more accuracy than that does

    def start(self, stored: Sequence[Tensor], like: Tensor, backward: bool, rank: int = 0) -> Started:
        weights, parts, first = iter(self.weights(stored, like.device)), [], 0
        for run in self.runs:
            for weight in run.join(list(itertools.islice(weights, run.length))):
                parts.append((run.function, weight, slice(first, first := first + weight.format.out_features)))
        return partial(self._matmul, partial(_backward if backward else _forward, parts))

    def _matmul(
        self, base: Callable[..., Tensor], x: Tensor, low_rank: LowRank | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if low_rank is None:
            return base(x, bias)
        if self.adds_lora_last:
            return base(x, bias).addmm_(low_rank[0], low_rank[1].T)
        return base(x, F.linear(*low_rank, bias))


def _forward(parts: Parts, x: Tensor, addend: Tensor | None) -> Tensor:
    """`addend` is a row, or a matrix that is overwritten."""
    out = addend if addend is not None and addend.ndim == 2 else None
    if len(parts) == 1:
        function, weight, _ = parts[0]
        return function(x, weight, False, addend, out)
    out = x.new_empty(len(x), parts[-1][2].stop) if out is None else out
    for function, weight, columns in parts:
        function(x, weight, False, None if addend is None else addend[..., columns], out[:, columns])
    return out


def _backward(parts: Parts, grad: Tensor, addend: Any) -> Tensor:
    """Overwrites `addend`."""
    for function, weight, columns in parts:
        addend = function(grad[:, columns], weight, True, addend, addend)
    return addend


def dequantized(x: Tensor, weight: Weight, backward: bool, addend: Tensor | None, out: Tensor | None) -> Tensor:
    return addmm(x, (decode_stacked if backward else decode_transposed)([weight], x.dtype), addend, out)


def few_rows(x: Tensor, weight: Weight, backward: bool, addend: Tensor | None, out: Tensor | None) -> Tensor:
    """Decodes inside the matmul. That kernel runs only forward, and needs a tile decoder."""
    if backward or not uses_triton(x.device) or not (decoder := weight.format.tile_decoder(weight.tensors)):
        return dequantized(x, weight, backward, addend, out)
    return few_rows_matmul(x, decoder, weight.format.out_features, addend, out)


def on_cpu(
    function: OneMatmul, x: Tensor, weight: Weight, backward: bool, addend: Tensor | None, out: Tensor | None
) -> Tensor:
    return add_into(out, function(x.cpu(), weight, backward, None, None).to(x.device), addend)
