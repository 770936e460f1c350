"""The ways to multiply rows by their experts' frozen weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain.formats.stack import Stack, decode_stacks
from qtrain.layers.matmul.base import SharedInput
from qtrain.layers.matmul.eight_bit import EightBits
from qtrain_kernels.eight_bit.matmul import LowRank
from qtrain_kernels.eight_bit.quantize import Scheme, quantize
from qtrain_kernels.experts.matmul import Encoded, grouped_matmul
from qtrain_kernels.experts.routing import Routing
from qtrain_kernels.runtime import references_only, uses_triton
from qtrain_kernels.sizes import ceil_div

MOST_DECODED = 2**27  # bytes at once, unless one expert has more


class Rows(NamedTuple):
    """One matmul's other operands, as `grouped_matmul` describes them."""

    x: Tensor
    routing: Routing
    gathers: bool
    low_rank: LowRank | None = None
    bias: Tensor | None = None


# Fills its first argument, given the stacks, the layer's own tensors, the rows, and whether it is the backward pass.
Way = Callable[[Tensor, Sequence[Stack], Sequence[Tensor], Rows, bool], object]


@dataclass
class Grouped(SharedInput):
    """With stacks, of which a token takes `choices` experts."""

    choices: int
    forward: Way
    backward: Way

    @property
    def multiply_adds(self) -> int:
        return self.choices * super().multiply_adds

    def __call__(self, stored: Sequence[Tensor], rows: Rows, backward: bool) -> Tensor:
        """A result for each of the routing's rows."""
        stacks = [Stack(*weight) for weight in self.weights(stored, rows.x.device)]
        out = rows.x.new_empty(len(rows.routing.tokens), self.formats[0].in_features if backward else self.out_features)
        (self.backward if backward else self.forward)(out, stacks, stored, rows, backward)
        return out


def decoding_first(out: Tensor, stacks: Sequence[Stack], stored: Sequence[Tensor], rows: Rows, backward: bool) -> None:
    is_ready = len(stacks) == 1 and stacks[0].dense is not None and stacks[0].dense.dtype == out.dtype
    for _, own_stacks, own in _in_parts(stacks, rows, 0 if is_ready else out.itemsize):
        dense = decode_stacks(own_stacks, out.dtype, own.routing)
        grouped_matmul(out, own.x, dense.mT if backward else dense, *own[1:])
        del dense  # or two parts would be alive at once


def decoding_inside(out: Tensor, stacks: Sequence[Stack], stored: Sequence[Tensor], rows: Rows, backward: bool) -> None:
    """That kernel needs tile decoders whose inputs come in order."""
    decoders = [each for stack in stacks if (each := stack.tile_decoder()) and each.order is None]
    if len(decoders) < len(stacks) or not uses_triton(out.device):
        return decoding_first(out, stacks, stored, rows, backward)

    (x, routing, gathers, low_rank, bias), first = rows, 0
    for stack, decoder in zip(stacks, decoders, strict=True):
        own, weights = slice(first, first := first + stack.format.out_features), Encoded(decoder, backward)
        if backward:
            grouped_matmul(
                out, x[:, own], weights, routing, gathers, None if own.start else low_rank, adds=own.start > 0
            )
        else:
            terms = low_rank and (low_rank[0], low_rank[1][:, own]), None if bias is None else bias[:, own]
            grouped_matmul(out[:, own], x, weights, routing, gathers, *terms)


def in_8_bits(
    bits: EightBits, out: Tensor, stacks: Sequence[Stack], stored: Sequence[Tensor], rows: Rows, backward: bool
) -> None:
    """Only tokens have outliers: inside the experts, each has channels of its own."""
    x, scheme = rows.x, Scheme(bits.dtype)
    if rows.gathers and not backward:
        scheme = bits.outliers.input_scheme(bits.dtype, x.shape[1], x.device, lambda: x)
    codes = quantize(x, scheme)
    for first, own_stacks, own in _in_parts(stacks, rows, 1):
        weights = bits.outliers.quantize_weight(own_stacks, stored, scheme, out.dtype, backward, first)
        grouped_matmul(out, codes, weights, *own[1:])
        del weights


by_references: Way = references_only()(decoding_first)


def on_cpu(out: Tensor, stacks: Sequence[Stack], stored: Sequence[Tensor], rows: Rows, backward: bool) -> None:
    x, routing, gathers, low_rank, bias = rows
    terms = low_rank and (low_rank[0].cpu(), low_rank[1].cpu()), None if bias is None else bias.cpu()
    on_host = Rows(x.cpu(), routing.to("cpu"), gathers, *terms)
    decoding_first(
        result := torch.empty_like(out, device="cpu"), [x.to("cpu") for x in stacks], stored, on_host, backward
    )
    out.copy_(result)


def _in_parts(stacks: Sequence[Stack], rows: Rows, itemsize: int) -> Iterator[tuple[int, list[Stack], Rows]]:
    """Equal runs of experts that fit when decoded, each with the number of its first."""
    x, routing, gathers, low_rank, bias = rows
    each = itemsize * sum(stack.format.out_features * stack.format.in_features for stack in stacks)
    step = ceil_div(routing.experts, max(1, ceil_div(routing.experts * each, MOST_DECODED)))
    for first in range(0, routing.experts, step):
        own = slice(first, first + step)
        terms = low_rank and (low_rank[0], low_rank[1][own]), None if bias is None else bias[own]
        yield first, [stack.part(own) for stack in stacks], Rows(x, routing.part(own), gathers, *terms)
