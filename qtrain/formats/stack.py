"""One weight for each expert, all in one format. Each of the format's tensors gains a first axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.formats.base import Dense, Format, Weight
from qtrain_kernels.decode import TileDecoder, decode_tiles, dense_decoder
from qtrain_kernels.experts.routing import Routing
from qtrain_kernels.runtime import uses_triton


@dataclass(frozen=True)
class DenseTransposed(Dense):
    """`[in, out]`, as gpt-oss holds its experts."""

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        out.copy_(tensors[0])


class Stack(NamedTuple):
    format: Format  # of one expert's weight
    tensors: Sequence[Tensor]

    @classmethod
    def of(cls, weights: Sequence[Weight]) -> "Stack":
        formats = list(dict.fromkeys(weight.format for weight in weights))
        for form in formats:
            recast = [weight.format.recast(weight.tensors, form) for weight in weights]
            if all(recast) and len({tuple(tensor.shape for tensor in each or ()) for each in recast}) == 1:
                return cls(form, [torch.stack(parts) for parts in zip(*recast, strict=True)])
        names = " and ".join(dict.fromkeys(form.name for form in formats))
        raise QtrainError(f"its experts are not stored alike ({names}), and qtrain needs one format for them all")

    @classmethod
    def cut(cls, tall: Weight, experts: int, axis: int) -> "Stack":
        """From one weight with each expert's outputs in turn, which all its tensors must have along `axis`."""
        tensors = [tensor.unflatten(axis, (experts, -1)).movedim(axis, 0).contiguous() for tensor in tall.tensors]
        return cls(replace(tall.format, out_features=tall.format.out_features // experts), tensors)

    @property
    def experts(self) -> int:
        return len(self.tensors[0])

    def expert(self, index: int) -> Weight:
        return Weight(self.format, [tensor[index] for tensor in self.tensors])

    def part(self, experts: slice) -> "Stack":
        return Stack(self.format, [tensor[experts] for tensor in self.tensors])

    def to(self, device: torch.device | str) -> "Stack":
        return Stack(self.format, [tensor.to(device) for tensor in self.tensors])

    @property
    def dense(self) -> Tensor | None:
        """As `[experts, out, in]`, if it needs no decoding."""
        if not isinstance(self.format, Dense):
            return None
        return self.tensors[0].mT if isinstance(self.format, DenseTransposed) else self.tensors[0]

    def tile_decoder(self) -> TileDecoder | None:
        if (dense := self.dense) is not None:
            return dense_decoder(dense.mT)
        if (first := self.format.tile_decoder(self.expert(0).tensors)) is None:
            return None
        stacked = {tensor.data_ptr(): tensor for tensor in self.tensors}  # any others are the format's own tables
        strides = tuple(x.numel() * (x.data_ptr() in stacked) for x in first.tensors)
        pairs = zip(first.tensors, strides, strict=True)
        tensors = tuple(x.as_strided((self.experts, x.numel()), (stride, 1)) for x, stride in pairs)
        order = None if first.order is None else stacked[first.order.data_ptr()]
        return first._replace(tensors=tensors, order=order, strides=strides)

    def decode_into(self, out: Tensor, routing: Routing | None = None) -> None:
        """Fill `out`, `[experts, in, out]` with any strides. Experts that `routing` gives no rows may be left out."""
        if (has_kernels := uses_triton(out.device)) and (decoder := self.tile_decoder()):
            decode_tiles(out, decoder, routing.bounds if routing else None)
            return
        for index in [index for index, _ in routing.spans()] if routing and not has_kernels else range(self.experts):
            self.format.decode_into(out[index], self.expert(index).tensors)


def decode_stacks(stacks: Sequence[Stack], dtype: torch.dtype, routing: Routing | None = None) -> Tensor:
    """Stacks that share an input, as one `[experts, total out, in]`. Use it and let it go."""
    if len(stacks) == 1 and (dense := stacks[0].dense) is not None:
        return dense.to(dtype)
    widths, first = [stack.format.out_features for stack in stacks], stacks[0]
    out = first.tensors[0].new_empty(first.experts, first.format.in_features, sum(widths), dtype=dtype)
    for stack, columns in zip(stacks, out.split(widths, dim=2), strict=True):
        stack.decode_into(columns, routing)
    return out.mT
