"""What every storage format provides, and a weight as the pair of a format and its tensors."""

import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.formats.grid import Grid
from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.runtime import uses_triton

_FORMATS: dict[str, type["Format"]] = {}  # every subclass, by its name


class NativeMatmul(NamedTuple):
    """A format's own matmul, which takes the tensors as they are stored and never builds the weight.

    `function(x, weight, backward, addend, out, is_fused, quant_dtype)` returns `x @ W.T + addend`, or `x @ W + addend`
    if `backward`, in `out` if that is given. The last two ask for the few-row kernel and for 8 bits, where it has them.
    """

    function: Callable[..., Tensor]
    join: Callable[[Sequence["Weight"]], Sequence["Weight"]]  # makes one weight of neighbours that it can take at once
    is_fp8: bool = False  # it rounds `x`, and so runs only on the back end "fp8"


@dataclass(frozen=True)
class Format(ABC):
    """How to read one weight's tensors. It holds no tensor itself: sharding swaps those between calls."""

    out_features: int
    in_features: int

    def __init_subclass__(cls) -> None:
        _FORMATS[cls.__name__] = cls

    @property
    @abstractmethod
    def name(self) -> str:
        """For people to read."""

    @property
    @abstractmethod
    def tensor_names(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def code_bits(self) -> int:
        """For each weight, without scales and tables."""

    @property
    def reorders_inputs(self) -> bool:
        """Whether its tiles' inputs are scattered, so that it decodes fast only into a dense row for each."""
        return False

    @abstractmethod
    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        """Fill `out`, `[in_features, out_features]` with any strides, rounding once to its dtype."""

    def grid(self, tensors: Sequence[Tensor]) -> Grid:
        """For merging an adapter back into this format."""
        raise QtrainError(f"the format {self.name} has no codes to choose anew; merge with --format dense")

    def tile_decoder(self, tensors: Sequence[Tensor]) -> TileDecoder | None:
        """For kernels that decode to other forms. Without one, they start from `decode_into`'s result."""
        return None

    @property
    def native_matmul(self) -> NativeMatmul | None:
        return None

    def rows(self, tensors: Sequence[Tensor], outputs: Tensor) -> "Weight | None":
        """The weight of those outputs alone, if they can be picked without decoding the others."""
        return None

    def recast(self, tensors: Sequence[Tensor], other: "Format") -> Sequence[Tensor] | None:
        """The same weight's tensors in another format, if that holds it exactly. A stack's weights need one format."""
        return tensors if other == self else None

    def to_spec(self) -> str:
        """The format as a string, since custom operators take no objects."""
        return json.dumps([type(self).__name__, asdict(self)])


@functools.cache
def format_from_spec(spec: str) -> Format:
    name, fields = json.loads(spec)
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    return _FORMATS[name](**fields)


@dataclass(frozen=True)
class Dense(Format):
    """An ordinary `[out, in]` weight, so that one can sit in a group beside quantized ones."""

    name = "dense"
    tensor_names = ("values",)
    code_bits = 32  # at most

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        out.copy_(tensors[0].T)


class Weight(NamedTuple):
    format: Format
    tensors: Sequence[Tensor]

    def to(self, device: torch.device | str) -> "Weight":
        return Weight(self.format, [tensor.to(device) for tensor in self.tensors])

    def tile_decoder(self) -> TileDecoder | None:
        return self.format.tile_decoder(self.tensors)


def decode_transposed(weights: Sequence[Weight], dtype: torch.dtype, spare_rows: int = 0) -> Tensor:
    """Weights that share an input, side by side as one `[in, total out]` matrix. Use it and let it go.

    Any `spare_rows` come below them, for the caller to fill.
    """
    if not spare_rows and are_dense(weights):
        dense = [weight.tensors[0].to(dtype) for weight in weights]
        return (dense[0] if len(dense) == 1 else torch.cat(dense)).T

    (N, K), like = _joint_shape(weights), weights[0].tensors[0]
    _decode_side_by_side((out := like.new_empty(K + spare_rows, N, dtype=dtype))[:K], weights)
    return out


def decode_stacked(weights: Sequence[Weight], dtype: torch.dtype, spare_rows: int = 0) -> Tensor:
    """The same for the backward matmul: one above another, as `[total out, in]`."""
    if not spare_rows and are_dense(weights):
        return decode_transposed(weights, dtype).T

    (N, K), like = _joint_shape(weights), weights[0].tensors[0]
    out = like.new_empty(N + spare_rows, K, dtype=dtype)
    # cuBLAS is faster with dense rows, which cost most kernels little and the references a slow transposing copy.
    if not uses_triton(out.device) or any(weight.format.reorders_inputs for weight in weights):
        out = out.view(K, -1).T
    _decode_side_by_side(out[:N].T, weights)
    return out


def add_into(out: Tensor | None, result: Tensor, addend: Tensor | None) -> Tensor:
    """`result + addend`, in `out` or else in place."""
    if addend is not None:
        return torch.add(result, addend, out=result if out is None else out)
    return result if out is None else out.copy_(result)


def require_finite(dense: Tensor) -> None:
    """Of a weight that is to be rounded."""
    if not dense.isfinite().all():
        raise QtrainError("the weight holds NaN or infinity; the checkpoint is damaged")


def are_dense(weights: Sequence[Weight]) -> bool:
    return all(isinstance(weight.format, Dense) for weight in weights)


def _joint_shape(weights: Sequence[Weight]) -> tuple[int, int]:
    return sum(weight.format.out_features for weight in weights), weights[0].format.in_features


def _decode_side_by_side(out: Tensor, weights: Sequence[Weight]) -> None:
    widths = [weight.format.out_features for weight in weights]
    for weight, columns in zip(weights, out.split(widths, dim=1), strict=True):
        weight.format.decode_into(columns, weight.tensors)
