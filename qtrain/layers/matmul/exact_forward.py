"""The matmul that is exact in the forward pass, and in 8 bits in the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qtrain.layers.matmul.base import Matmul, Started
from qtrain_kernels.eight_bit.quantize import Scheme


@dataclass
class ExactForward(Matmul):
    """Rounding in the backward pass hardly turns the gradient, where in the forward pass it may."""

    exact: Matmul
    rounded: Matmul

    def start(self, stored: Sequence[Tensor], like: Any, backward: bool, rank: int = 0) -> Started:
        return (self.rounded if backward else self.exact).start(stored, like, backward, rank)

    @property
    def grad_scheme(self) -> Scheme | None:
        return self.rounded.grad_scheme
