"""Linears that share an input (q, k and v; gate and up; or one alone), with their adapters: one pass each way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtrain.layers.matmul.base import Matmul, Operand
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from qtrain.ops.lora import LoraSlice, StackedLora
from qtrain_kernels.eight_bit.quantize import Rotated, Scheme


class LinearGroup(NamedTuple):
    """For one call. What may be trained passes through autograd in one list: the bias, and each slice's A and B."""

    matmul: Matmul
    stored: Sequence[Tensor]  # each weight's tensors in turn: the Parameters themselves, which sharding refills
    slices: Sequence[LoraSlice]
    dtype: torch.dtype
    is_one_token: bool

    @property
    def rank(self) -> int:
        return self.slices[-1].ranks.stop if self.slices else 0

    @property
    def has_dropout(self) -> bool:
        return any(part.dropout for part in self.slices)

    @property
    def is_8_bit(self) -> bool:
        """In the forward pass, which decides what is saved."""
        return isinstance(self.matmul, Rotated8Bit)

    def input_scheme(self, device: torch.device, sample: Callable[[], Tensor]) -> Scheme | None:
        """If its input need exist only as codes, how to write them. Dropout has to mask single values."""
        return None if self.has_dropout else self.matmul.input_scheme(device, sample)


class Saved(NamedTuple):
    """What the adapters' gradients need. The input is `x`, or its codes, or is made again by the caller."""

    A: Any = None
    B: Any = None
    seeds: Tensor | None = None
    shrunk: Any = None
    x: Tensor | None = None
    codes: Any = None
    scales: Any = None
    outliers: Tensor | None = None
    channels: Tensor | None = None


class Forward:
    """Building it starts to decode the weights, unless the output's values will not be read."""

    def __init__(self, group: LinearGroup, tensors: Sequence[Tensor], like: Operand, backward_only: bool = False):
        self._group, self._bias = group, tensors[0]
        self._base = None if backward_only else group.matmul.start(group.stored, like, False, group.rank)
        self.lora = None
        if group.slices:
            self.lora = StackedLora.stack(group.slices, tensors[1:], group.matmul.out_features, group.dtype)

    def __call__(self, x: Operand, shrunk: Tensor | None = None, saves_x: bool = True) -> tuple[Tensor, list[Any]]:
        """Return the output, and the tensors that `Backward` takes. `shrunk` is `x @ A.T`, if the caller has it."""
        low_rank, saved = None, Saved()
        if lora := self.lora:
            low_rank = lora.shrink(x) if shrunk is None else shrunk, lora.B
            forms = (None, x.codes, x.scales, x.outliers, x.scheme.channels) if isinstance(x, Rotated) else (x,)
            saved = Saved(lora.A, lora.B, lora.seeds, low_rank[0], *(forms if saves_x else ()))
        if self._base:
            return self._base(x, low_rank, self._bias), list(saved)
        rows = x.codes if isinstance(x, Rotated) else x
        unread = rows.new_zeros((), dtype=self._group.dtype).expand(len(rows), self._group.matmul.out_features)
        return unread, list(saved)


class Backward:
    """Building it starts to decode the weights, if the input needs a gradient, and finds the gradients of B."""

    def __init__(self, group: LinearGroup, tensors: Sequence[Any], grad: Any, x_needs_grad: bool = True) -> None:
        self._saved, self._grad = (saved := Saved(*tensors)), grad
        self.base: Any = group.matmul.start(group.stored, grad, True, group.rank) if x_needs_grad else None
        self.lora = StackedLora(group.slices, saved.A, saved.B, saved.seeds) if group.slices else None
        if self.lora:
            self.grad_shrunk, self._grad_Bs = self.lora.grad_shrunk_and_Bs(saved.shrunk, grad)

    def grad_x(self) -> Tensor:
        return self.lora.grad_x(self.grad_shrunk, self._grad, self.base) if self.lora else self.base(self._grad)

    def grad_A(self, x: Operand | None = None) -> Tensor | None:
        """Pass `x` if it was not saved."""
        if not self.lora:
            return None
        if x is None and (x := (saved := self._saved).x) is None:
            x = Rotated(saved.codes, saved.scales, saved.outliers, Scheme(saved.codes.dtype, saved.channels))
        self._saved = Saved()  # so that the input can go before its gradient comes
        return self.lora.grad_A(x, self.grad_shrunk)

    def grads(self, grad_A: Any, bias_needs_grad: bool) -> list[Tensor | None]:
        """Of the group's tensors."""
        factors = self.lora.grad_factors(grad_A, self._grad_Bs) if self.lora else []
        return [self._grad.sum(0) if bias_needs_grad else None, *factors]
