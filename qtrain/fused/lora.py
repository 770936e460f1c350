"""The LoRA terms of a projection group, stacked so that each product serves all of them.

With A `[R, K]` the A factors one above another, and B `[N, R]` the scaled B factors in blocks:

    down = x @ A.T          out = down @ B.T
    grad_down = grad @ B    grad_x = grad_down @ A      grad_A = grad_down.T @ x      grad_B = grad.T @ down
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qtrain_kernels import lora_dropout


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
    def stack(cls, terms: Sequence[Term], factors: Sequence[Tensor], out_features: int, like: Tensor) -> Self:
        """`factors` is each term's A and then its B."""
        rank = terms[-1].ranks.stop
        A = torch.cat(list(factors[0::2])).to(like.dtype)
        B = like.new_zeros(out_features, rank)
        for term, factor in zip(terms, factors[1::2], strict=True):
            torch.mul(factor, term.scale, out=B[term.outputs, term.ranks])
        seeds = None
        if any(term.dropout for term in terms):
            # From the device's generator, which checkpointing rewinds: recomputation then draws the same masks.
            seeds = torch.randint(2**31 - 1, (len(terms), 1), dtype=torch.int32, device=like.device)
        return cls(terms, A, B, seeds)

    def down(self, x: Tensor) -> Tensor:
        if self.seeds is None:
            return x @ self.A.T
        return torch.cat([lora_dropout.down(x, self.A[ranks], *mask) for ranks, mask in self._masks()], dim=1)

    def grad_x(self, grad_down: Tensor, grad: Tensor, base: Tensor) -> Tensor:
        """The whole gradient of the input: LoRA's part plus `grad @ base`."""
        if self.seeds is None:
            return (grad_down @ self.A).addmm_(grad, base)
        grad_x = grad @ base
        for ranks, mask in self._masks():
            lora_dropout.add_grad_x(grad_x, grad_down[:, ranks], self.A[ranks], *mask)
        return grad_x

    def grad_factors(self, x: Tensor, down: Tensor, grad: Tensor, grad_down: Tensor) -> list[Tensor]:
        """In float32, in the order of `factors`."""
        if self.seeds is None:
            stacked = (grad_down.T @ x).float()
            grad_As = [stacked[term.ranks] for term in self.terms]
        else:
            grad_As = [lora_dropout.grad_A(x, grad_down[:, ranks], *mask) for ranks, mask in self._masks()]
        grad_B = (grad.T @ down).float()
        grad_Bs = [grad_B[term.outputs, term.ranks] * term.scale for term in self.terms]
        return [grad_factor for pair in zip(grad_As, grad_Bs, strict=True) for grad_factor in pair]

    def _masks(self) -> Iterator[tuple[slice, tuple[Tensor, float]]]:
        assert self.seeds is not None
        for term, seed in zip(self.terms, self.seeds, strict=True):
            yield term.ranks, (seed, term.dropout)
