"""What every matmul with frozen weights provides."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from qtrain.formats.base import Format, Weight
from qtrain.layers.backends import Backend
from qtrain_kernels.eight_bit.matmul import LowRank
from qtrain_kernels.eight_bit.quantize import Rotated, Scheme

Operand = Tensor | Rotated


class Started(Protocol):
    def __call__(self, x: Any, low_rank: LowRank | None = None, bias: Tensor | None = None, /) -> Tensor:
        """`x @ W.T + left @ right.T + bias`, or backward `x @ W + left @ right.T`. Call it once.

        LoRA's term joins the sum in float32: a small update would round away against a result that was rounded first.
        """


@dataclass
class SharedInput:
    """Weights that share an input, as if they were one `W`. It holds no tensor: sharding swaps those."""

    formats: Sequence[Format]
    backends: Sequence[Backend]

    @property
    def out_features(self) -> int:
        return sum(form.out_features for form in self.formats)

    @property
    def multiply_adds(self) -> int:
        """For a token, in either pass."""
        return self.formats[0].in_features * self.out_features

    def weights(self, stored: Sequence[Tensor], device: torch.device) -> list[Weight]:
        tensors = iter(stored)
        return [
            Weight(form, backend.fetch(list(itertools.islice(tensors, len(form.tensor_names))), device))
            for form, backend in zip(self.formats, self.backends, strict=True)
        ]


class Matmul(SharedInput, ABC):
    @abstractmethod
    def start(self, stored: Sequence[Tensor], like: Any, backward: bool, rank: int = 0) -> Started:
        """Call it before LoRA's thin matmuls, which decoding may then run beside.

        `stored` is each weight's tensors in turn, `like` has the operand's rows and dtype, and `rank` is LoRA's.
        """

    def input_scheme(self, device: torch.device, sample: Callable[[], Tensor]) -> Scheme | None:
        """If it multiplies 8-bit codes, how to write its input as such. `sample` gives that input in 16 bits."""
        return None

    @property
    def grad_scheme(self) -> Scheme | None:
        """The same for its output's gradient."""
        return None


def addmm(x: Tensor, right: Tensor, addend: Tensor | None, out: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), right.shape[1]) if out is None else out  # with `out=`, autocast leaves the dtype alone
    return torch.mm(x, right, out=out) if addend is None else torch.addmm(addend, x, right, out=out)
