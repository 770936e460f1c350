"""The LoRA terms of a projection group, stacked so that each product serves all of them.

With A `[R, K]` the A factors one above another, and B `[N, R]` the scaled B factors in blocks:

    down = x @ A.T          out = down @ B.T
    grad_down = grad @ B    grad_x = grad_down @ A      grad_A = grad_down.T @ x      grad_B = grad.T @ down

`x` and `grad` may exist only as 8-bit codes, but not `x` under dropout.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.matmul import LowRank, multiply
from qtrain_kernels.eight_bit.outer import dense_outer, outer
from qtrain_kernels.eight_bit.quantize import Rotated, cast
from qtrain_kernels.lora import dropout as lora_dropout
from qtrain_kernels.lora.backward import HIGHEST_RANK, lora_backward
from qtrain_kernels.lora.stack import Factors, stack_into

Operand = Tensor | Rotated

LARGE_GRADIENT_BYTES = 2**27  # below this, adding up the kernel's parts costs what it saves


class Base(Protocol):
    def multiply(self, grad: Tensor, low_rank: LowRank | None = None, /) -> Tensor:
        """`grad @ W + left @ right.T`."""


class Term(NamedTuple):
    """One adapter on one member of the group."""

    outputs: slice
    ranks: slice
    scale: float
    dropout: float


class StackedLora(NamedTuple):
    terms: Sequence[Term]
    A: Tensor
    B: Tensor
    seeds: Tensor | None  # one dropout mask per term, as in PEFT; None without dropout

    @classmethod
    def stack(cls, terms: Sequence[Term], factors: Sequence[Tensor], out_features: int, dtype: torch.dtype) -> Self:
        """`factors` is each term's A and then its B."""
        rank, like = terms[-1].ranks.stop, factors[0]
        A, B = like.new_empty(rank, like.shape[1], dtype=dtype), like.new_empty(out_features, rank, dtype=dtype)
        pairs = zip(terms, factors[0::2], factors[1::2], strict=True)
        stack_into(A, B, [Factors(a, b, term.scale, term.outputs.start, term.ranks.start) for term, a, b in pairs])
        seeds = None
        if any(term.dropout for term in terms):
            # From the device's generator, which checkpointing rewinds: recomputation then draws the same masks.
            seeds = torch.randint(2**31 - 1, (len(terms), 1), dtype=torch.int32, device=A.device)
        return cls(terms, A, B, seeds)

    def down(self, x: Operand) -> Tensor:
        if self.seeds is None:
            return _times_transposed(x, self.A)
        assert isinstance(x, Tensor)
        return torch.cat([lora_dropout.down(x, self.A[ranks], *mask) for ranks, mask in self._masks()], dim=1)

    def grad_down(self, grad: Operand) -> Tensor:
        return _times_transposed(grad, self.B.T)

    def grad_x(self, grad_down: Tensor, grad: Tensor, base: Base) -> Tensor:
        """The whole gradient of the input: LoRA's part plus the base's."""
        if self.seeds is None:
            return base.multiply(grad, (grad_down, self.A.T))
        return self.add_masked_grad_x(base.multiply(grad), grad_down)

    def add_masked_grad_x(self, grad_x: Tensor, grad_down: Tensor) -> Tensor:
        for ranks, mask in self._masks():
            lora_dropout.add_grad_x(grad_x, grad_down[:, ranks], self.A[ranks], *mask)
        return grad_x

    def grad_A(self, x: Operand, grad_down: Tensor) -> Tensor:
        if self.seeds is None:
            return outer(grad_down, x, self.A.shape[1]) if isinstance(x, Rotated) else dense_outer(grad_down, x)
        assert isinstance(x, Tensor)
        return torch.cat([lora_dropout.grad_A(x, grad_down[:, ranks], *mask) for ranks, mask in self._masks()])

    def grad_Bs(self, down: Tensor, grad: Operand) -> list[Tensor]:
        grad_B = outer(down, grad, len(self.B)).T if isinstance(grad, Rotated) else dense_outer(grad, down)
        blocks = [(grad_B[term.outputs, term.ranks], term.scale) for term in self.terms]
        return [torch.mul(block, scale, out=block.new_empty(block.shape)) for block, scale in blocks]  # contiguous

    def grad_down_and_Bs(self, down: Tensor, grad: Operand) -> tuple[Tensor, list[Tensor]]:
        """A gradient too large for the cache is read once for both."""
        is_thin = all(len(self.A[term.ranks]) <= HIGHEST_RANK for term in self.terms)
        if isinstance(grad, Rotated) or grad.nbytes < LARGE_GRADIENT_BYTES or not is_thin:
            return self.grad_down(grad), self.grad_Bs(down, grad)
        grad_down, grad_Bs = torch.empty_like(down), []
        for outputs, ranks, scale, _ in self.terms:
            grad_down[:, ranks], grad_B = lora_backward(grad[:, outputs], down[:, ranks], self.B[outputs, ranks])
            grad_Bs.append(grad_B.mul_(scale))
        return grad_down, grad_Bs

    def grad_factors(self, grad_A: Tensor, grad_Bs: Sequence[Tensor]) -> list[Tensor]:
        """In the order of `factors`."""
        return [part for term, grad_B in zip(self.terms, grad_Bs, strict=True) for part in (grad_A[term.ranks], grad_B)]

    def _masks(self) -> Iterator[tuple[slice, tuple[Tensor, float]]]:
        assert self.seeds is not None
        for term, seed in zip(self.terms, self.seeds, strict=True):
            yield term.ranks, (seed, term.dropout)


def _times_transposed(x: Operand, factor: Tensor) -> Tensor:
    return multiply(x, cast(factor, x.scheme), factor.dtype) if isinstance(x, Rotated) else x @ factor.T
