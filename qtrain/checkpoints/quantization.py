"""What each kind of quantized folder provides: a reader and a writer, in one module."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.formats.base import Weight
from qtrain.formats.stack import Stack

# Each layer's weight under its path, and each projection of experts under its Parameter's name.
PackedWeights = Iterator[tuple[str, Weight | list[Stack]]]


class Quantization(Protocol):
    """A checkpoint's settings."""

    @property
    def file_stem(self) -> str: ...

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]: ...

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        """The name and the new content of the one tensor, among those `stored`, that holds this layer's codes."""


class Rounded(NamedTuple):
    """A dense model whose layers were rounded as they loaded, as the writer of a new config needs to know it."""

    formats: dict[str, Any]  # by layer, and all of the writer's own class
    dense: list[str]  # the other linear layers
    head: str
    is_transposed: bool  # as GPT-2's layers are
    dtype: str  # the dense checkpoint's
