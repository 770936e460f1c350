"""The adapters of a group of linears, stacked so that each matmul serves all of them.

With A `[R, K]` the A factors one above another, and B `[N, R]` the scaled B factors in blocks:

    shrunk = x @ A.T          out = shrunk @ B.T
    grad_shrunk = grad @ B    grad_x = grad_shrunk @ A      grad_A = grad_shrunk.T @ x      grad_B = grad.T @ shrunk

`x` and `grad` may exist only as 8-bit codes, but not `x` under dropout.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qtrain.layers.matmul.base import Operand, Started
from qtrain.ops.conditions import dropout_seeds
from qtrain_kernels.eight_bit.matmul import matmul
from qtrain_kernels.eight_bit.outer import dense_outer, outer
from qtrain_kernels.eight_bit.quantize import Rotated, quantize
from qtrain_kernels.lora import dropout as lora_dropout
from qtrain_kernels.lora.backward import HIGHEST_RANK, lora_backward
from qtrain_kernels.lora.stack import Factors, stack_into, unstack

LARGE_GRADIENT_BYTES = 2**27  # below this, adding up the kernel's parts costs what it saves


class LoraSlice(NamedTuple):
    """One adapter on one linear of the group."""

    outputs: slice
    ranks: slice
    scale: float
    dropout: float


class StackedLora(NamedTuple):
    slices: Sequence[LoraSlice]
    A: Tensor
    B: Tensor
    seeds: Tensor | None  # one dropout mask per slice, as in PEFT; None without dropout

    @classmethod
    def stack(
        cls, slices: Sequence[LoraSlice], factors: Sequence[Tensor], out_features: int, dtype: torch.dtype
    ) -> Self:
        """`factors` is each slice's A and then its B."""
        rank, like = slices[-1].ranks.stop, factors[0]
        A, B = like.new_empty(rank, like.shape[1], dtype=dtype), like.new_empty(out_features, rank, dtype=dtype)
        pairs = zip(slices, factors[0::2], factors[1::2], strict=True)
        stack_into(A, B, [Factors(a, b, part.scale, part.outputs.start, part.ranks.start) for part, a, b in pairs])
        seeds = dropout_seeds(len(slices), A.device) if any(part.dropout for part in slices) else None
        return cls(slices, A, B, seeds)

    def shrink(self, x: Operand) -> Tensor:
        if self.seeds is None:
            return _times_transposed(x, self.A)
        assert isinstance(x, Tensor)
        return torch.cat([lora_dropout.shrink(x, self.A[ranks], *mask) for ranks, mask in self._masks()], dim=1)

    def grad_shrunk(self, grad: Operand) -> Tensor:
        return _times_transposed(grad, self.B.T)

    def grad_x(self, grad_shrunk: Tensor, grad: Operand, base: Started) -> Tensor:
        """The whole gradient of the input: LoRA's part plus the base's."""
        if self.seeds is None:
            return base(grad, (grad_shrunk, self.A.T))
        grad_x = base(grad)
        for ranks, mask in self._masks():
            lora_dropout.add_grad_x(grad_x, grad_shrunk[:, ranks], self.A[ranks], *mask)
        return grad_x

    def grad_A(self, x: Operand, grad_shrunk: Tensor) -> Tensor:
        if self.seeds is None:
            return outer(grad_shrunk, x, self.A.shape[1]) if isinstance(x, Rotated) else dense_outer(grad_shrunk, x)
        assert isinstance(x, Tensor)
        return torch.cat([lora_dropout.grad_A(x, grad_shrunk[:, ranks], *mask) for ranks, mask in self._masks()])

    def grad_Bs(self, shrunk: Tensor, grad: Operand) -> list[Tensor]:
        grad_B = outer(shrunk, grad, len(self.B)).T if isinstance(grad, Rotated) else dense_outer(grad, shrunk)
        return unstack(grad_B, [part[:3] for part in self.slices])

    def grad_shrunk_and_Bs(self, shrunk: Tensor, grad: Operand) -> tuple[Tensor, list[Tensor]]:
        """A gradient too large for the cache is read once for both."""
        is_large = isinstance(grad, Tensor) and grad.nbytes >= LARGE_GRADIENT_BYTES
        if not is_large or any(len(self.A[part.ranks]) > HIGHEST_RANK for part in self.slices):
            return self.grad_shrunk(grad), self.grad_Bs(shrunk, grad)
        assert isinstance(grad, Tensor)
        grad_shrunk, grad_Bs = torch.empty_like(shrunk), []
        for outputs, ranks, scale, _ in self.slices:
            grad_shrunk[:, ranks], grad_B = lora_backward(grad[:, outputs], shrunk[:, ranks], self.B[outputs, ranks])
            grad_Bs.append(grad_B.mul_(scale))
        return grad_shrunk, grad_Bs

    def grad_factors(self, grad_A: Tensor, grad_Bs: Sequence[Tensor]) -> list[Tensor]:
        """In the order of `factors`."""
        pairs = zip(self.slices, grad_Bs, strict=True)
        return [grad for part, grad_B in pairs for grad in (grad_A[part.ranks], grad_B)]

    def _masks(self) -> Iterator[tuple[slice, tuple[Tensor, float]]]:
        assert self.seeds is not None
        for part, seed in zip(self.slices, self.seeds, strict=True):
            yield part.ranks, (seed, part.dropout)


def _times_transposed(x: Operand, factor: Tensor) -> Tensor:
    return matmul(x, quantize(factor, x.scheme), factor.dtype) if isinstance(x, Rotated) else x @ factor.T
