"""What every storage format provides, and a weight as the pair of a format and its tensors."""

import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.decode import TileDecoder


@dataclass(frozen=True)
class Format(ABC):
    """How to read one weight's tensors. It holds no tensor itself: sharding swaps those between calls."""

    out_features: int
    in_features: int

    @property
    @abstractmethod
    def tensor_names(self) -> tuple[str, ...]: ...

    @abstractmethod
    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        """Fill `out`, `[in_features, out_features]` with any strides, rounding once to its dtype."""

    def tile_decoder(self, tensors: Sequence[Tensor]) -> TileDecoder | None:
        """For kernels that decode to other forms. Without one, they start from `decode_into`'s result."""
        return None

    def to_spec(self) -> str:
        """The format as a string, since custom operators take no objects."""
        return json.dumps([type(self).__name__, asdict(self)])


@functools.cache
def format_from_spec(spec: str) -> Format:
    name, fields = json.loads(spec)
    return {kind.__name__: kind for kind in Format.__subclasses__()}[name](**fields)


@dataclass(frozen=True)
class Dense(Format):
    """An ordinary `[out, in]` weight, so that one can sit in a group beside quantized ones."""

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return ("weight",)

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        out.copy_(tensors[0].T)


class Weight(NamedTuple):
    format: Format
    tensors: Sequence[Tensor]


def decode_transposed(weights: Sequence[Weight], dtype: torch.dtype, margins: tuple[int, int] = (0, 0)) -> Tensor:
    """Weights that share an input, side by side as one `[in, total out]` matrix. Use it and let it go.

    `margins` is how many rows to leave below them and columns after them, for the caller to fill.
    """
    if not any(margins) and all(isinstance(weight.format, Dense) for weight in weights):
        dense = [weight.tensors[0].to(dtype) for weight in weights]
        return (dense[0] if len(dense) == 1 else torch.cat(dense)).T

    rows, widths = weights[0].format.in_features, [weight.format.out_features for weight in weights]
    out = weights[0].tensors[0].new_empty(rows + margins[0], sum(widths) + margins[1], dtype=dtype)
    for weight, columns in zip(weights, out[:rows, : sum(widths)].split(widths, dim=1), strict=True):
        weight.format.decode_into(columns, weight.tensors)
    return out
