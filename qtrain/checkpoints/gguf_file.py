"""A GGUF file's metadata and tensors, checked. Importing this imports the `gguf` package."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, dequantize
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from qtrain.checkpoints.gguf_source import MAGIC
from qtrain.checkpoints.holes import Span, refuse_holes
from qtrain.checkpoints.messages import library_errors_as
from qtrain.errors import QtrainError
from qtrain.formats.gguf import gguf_weight, with_codes
from qtrain.formats.grid import Grid

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# Far above any model's. The package would go on reading gigabytes of weights as the header that a count claims.
_MOST_ENTRIES, _MOST_ARRAY_ITEMS, _LONGEST_STRING, _MOST_DIMENSIONS = 2**16, 2**22, 2**27, 4

Value = TypeVar("Value")


class Field(NamedTuple):
    value: Any
    types: Sequence[GGUFValueType]  # an array's is followed by its elements'


class GgufTensor(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # slowest first, as torch has it; the file lists it in reverse
    read: Callable[[], NDArray[np.uint8]]

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.kind]]
        return math.prod(self.shape) // weights * size

    def rows(self) -> Tensor:
        """The stored bytes, `[..., bytes per row]`."""
        return torch.from_numpy(self.read()).view(*self.shape[:-1], -1)

    def floats(self) -> Tensor:
        if self.kind in FLOAT_TYPES:
            return self.rows().view(FLOAT_TYPES[self.kind])
        return torch.from_numpy(dequantize(self.rows().numpy(), GGMLQuantizationType[self.kind]))

    def grid(self, device: torch.device) -> Grid:
        form, planes = gguf_weight(self.kind, self.rows().to(device))
        return form.grid(planes)

    def with_codes(self, codes: Tensor) -> Self:
        return self._replace(read=with_codes(self.kind, self.rows(), codes).cpu().numpy().ravel)


@dataclass(frozen=True)
class GgufFile:
    fields: dict[str, Field]
    tensors: dict[str, GgufTensor]

    @classmethod
    def open(cls, parts: Sequence[Path]) -> Self:
        """The first part holds the metadata."""
        files = [_parse(path.absolute(), path.stat().st_ctime_ns, path.stat().st_size) for path in parts]
        if (count := files[0].get("split.count", int, 1)) > len(parts):
            raise QtrainError(f"this is one of {count} parts; keep their names, which end in -00001-of-{count:05}.gguf")
        tensors: dict[str, GgufTensor] = {}
        for file in files:
            if twice := tensors.keys() & file.tensors.keys():
                raise QtrainError(f"the tensor {min(twice)} is in two of the parts")
            tensors |= file.tensors
        return cls(files[0].fields, tensors)

    def __contains__(self, key: str) -> bool:
        return key in self.fields

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """A key with no default is required."""
        if (value := self.fields[key].value if key in self else default) is None:
            raise QtrainError(f"the metadata has no {key}")
        if not isinstance(value, kind):
            raise QtrainError(f"{key} is of type {type(value).__name__}, but qtrain reads only one {kind.__name__}")
        return value

    def get_optional(self, key: str, kind: type[Value]) -> Value | None:
        return self.get(key, kind) if key in self else None

    def get_size(self, key: str, default: int | None = None) -> int:
        if (size := self.get(key, int, default)) < 1:
            raise QtrainError(f"{key} is {size}; the file is damaged")
        return size

    def is_list(self, key: str) -> bool:
        return key in self and isinstance(self.fields[key].value, list)

    def get_list(self, key: str, kind: type[Value], default: list[Value] | None = None) -> list[Value]:
        if (items := self.get(key, list, default)) and not isinstance(items[0], kind):  # all are of one type
            raise QtrainError(f"{key} is a list of {type(items[0]).__name__}, not of {kind.__name__}")
        return items

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise QtrainError(f"the file has no tensor {name}")
        return self.tensors[name]


@functools.lru_cache(maxsize=4)
def _parse(path: Path, *version: int) -> GgufFile:
    """Cached, since a large vocabulary takes seconds and a command asks for config, tokenizer and weights in turn."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise QtrainError(f"{path.name} is not a GGUF file; a download may have failed or left a Git LFS pointer")
    with library_errors_as(f"the header of {path.name} is damaged or incomplete"):
        reader = _Reader(path)
        fields = {key: Field(f.contents(), f.types) for key, f in reader.fields.items() if not key.startswith("GGUF.")}

    spans = [Span(t.name, t.shape.tolist()[::-1], t.data_offset, t.data_offset + t.n_bytes) for t in reader.tensors]
    for first, second in itertools.pairwise(sorted(spans, key=lambda span: span.start)):
        if first.end > second.start:
            raise QtrainError(f"the tensor {first.name} runs into {second.name}; {path.name} is damaged")
    refuse_holes(path, spans)
    tensors = {
        span.name: GgufTensor(tensor.tensor_type.name, tuple(span.shape), functools.partial(_read_bytes, path, span))
        for tensor, span in zip(reader.tensors, spans, strict=True)
    }
    return GgufFile(fields, tensors)


def _read_bytes(path: Path, span: Span) -> NDArray[np.uint8]:
    return np.fromfile(path, np.uint8, span.end - span.start, offset=span.start)


class _Reader(GGUFReader):
    """The package's reader reads past the end of a file in silence, trusts every count, and names no tensor."""

    _array_items = 0

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order == "S":
            raise QtrainError("this is a big-endian file; qtrain reads little-endian ones")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(_MOST_ENTRIES, count, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(_MOST_ENTRIES, count, "tensors"))

    def _get_str(self, offset: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        length = self._get(offset, np.uint64)
        return length, self._get(offset + 8, np.uint8, _at_most(_LONGEST_STRING, length[0], "bytes in a string"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if int(raw_type) == GGUFValueType.ARRAY:
            if self._get(orig_offs, np.uint32)[0] == GGUFValueType.ARRAY:
                raise QtrainError("the header holds an array of arrays, which llama.cpp does not read either")
            count = self._array_items + int(self._get(orig_offs + 4, np.uint64)[0])
            self._array_items = _at_most(_MOST_ARRAY_ITEMS, count, "items in its arrays")
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            *_, dimensions, (type_id,), (offset,) = field.parts
            _at_most(_MOST_DIMENSIONS, dimensions.size, f"dimensions for {field.name}")
            if (sizes := GGML_QUANT_SIZES.get(type_id)) is None:
                raise QtrainError(f"{field.name} has the type number {type_id}, which is not supported")
            weights, size = sizes
            if not dimensions.size or not dimensions.all() or dimensions[0] % weights:
                kind, shape = GGMLQuantizationType(type_id).name, dimensions.tolist()[::-1]
                raise QtrainError(f"{field.name} has shape {shape}, which blocks of {kind} cannot fill")
            if int(start_offs) + int(offset) + math.prod(dimensions.tolist()) // weights * size > len(self.data):
                raise QtrainError(f"the file is incomplete: it ends before the tensor {field.name} does")
        super()._build_tensors(start_offs, fields)


def _at_most(limit: int, count: int, things: str) -> int:
    if (count := int(count)) > limit:
        raise QtrainError(f"the header claims {count:,} {things}, and the limit is {limit:,}; the file is damaged")
    return count
