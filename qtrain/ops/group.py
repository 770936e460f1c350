"""Projections that share an input (q/k/v, gate/up, or one alone), as an autograd function takes them."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qtrain.formats.base import Format, Weight
from qtrain.fused.lora_modules import adapters_of, base_of
from qtrain.layers.backends import Backend
from qtrain.layers.linear import backend_of, is_one_token, stored_weight
from qtrain.ops.lora import LoraSlice


class LinearGroup(NamedTuple):
    """It holds no tensor. Those go through autograd in one list: the bias, each term's A and B, the stored weights."""

    formats: list[Format]
    backends: list[Backend]
    slices: list[LoraSlice]
    one_token: bool

    @classmethod
    def read(cls, linears: Sequence[nn.Module], like: Tensor, dtype: torch.dtype) -> tuple[Self, list[Any]]:
        bases = [base_of(linear) for linear in linears]
        weights = [stored_weight(base) for base in bases]
        slices, factors = _lora_slices(linears)
        stored = [tensor for weight in weights for tensor in weight.tensors]
        one_token = is_one_token(like)
        backends = [backend_of(base, one_token) for base in bases]
        group = cls([weight.format for weight in weights], backends, slices, one_token)
        return group, [_joint_bias(bases, like, dtype), *factors, *stored]

    @property
    def out_features(self) -> int:
        return sum(form.out_features for form in self.formats)

    @property
    def rank(self) -> int:
        return self.slices[-1].ranks.stop if self.slices else 0

    @property
    def has_dropout(self) -> bool:
        return any(part.dropout for part in self.slices)

    def split(self, tensors: Sequence[Tensor]) -> tuple[Tensor | None, Sequence[Tensor], Sequence[Tensor]]:
        """The bias, the factors and the stored weights."""
        first_stored = 1 + 2 * len(self.slices)
        return tensors[0], tensors[1:first_stored], tensors[first_stored:]

    def weights(self, stored: Sequence[Tensor], device: torch.device) -> list[Weight]:
        """Ready for a matmul with rows on `device`."""
        tensors = iter(stored)
        return [
            Weight(form, backend.fetch(list(itertools.islice(tensors, len(form.tensor_names))), device))
            for form, backend in zip(self.formats, self.backends, strict=True)
        ]


def _lora_slices(linears: Sequence[nn.Module]) -> tuple[list[LoraSlice], list[Tensor]]:
    slices, factors, first_output, first_rank = [], [], 0, 0
    for linear in linears:
        outputs = slice(first_output, first_output + base_of(linear).out_features)
        for adapter in adapters_of(linear):
            ranks = slice(first_rank, first_rank + len(adapter.A))
            slices.append(LoraSlice(outputs, ranks, adapter.scale, adapter.dropout))
            factors += [adapter.A, adapter.B]
            first_rank = ranks.stop
        first_output = outputs.stop
    return slices, factors


def _joint_bias(bases: Sequence[nn.Linear], like: Tensor, dtype: torch.dtype) -> Tensor | None:
    if all(base.bias is None for base in bases):
        return None
    parts: list[Tensor] = [like.new_zeros(base.out_features) if base.bias is None else base.bias for base in bases]
    return torch.cat(parts).to(dtype)
