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
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from qtrain.checkpoints.gguf_source import MAGIC
from qtrain.errors import QtrainError

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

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
        return self.rows().view(FLOAT_TYPES[self.kind])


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
    try:
        reader = _Reader(path)
        fields = {key: Field(f.contents(), f.types) for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    except QtrainError:
        raise
    except (ValueError, KeyError, OverflowError) as error:
        raise QtrainError(f"the header of {path.name} is damaged or incomplete: {error}") from error

    for first, second in itertools.pairwise(sorted(reader.tensors, key=lambda tensor: tensor.data_offset)):
        if first.data_offset + first.n_bytes > second.data_offset:
            raise QtrainError(f"the tensor {first.name} runs into {second.name}; {path.name} is damaged")
    tensors = {
        tensor.name: GgufTensor(
            tensor.tensor_type.name,
            tuple(reversed(tensor.shape.tolist())),
            functools.partial(_read_bytes, path, tensor.data_offset, tensor.n_bytes),
        )
        for tensor in reader.tensors
    }
    return GgufFile(fields, tensors)


def _read_bytes(path: Path, start: int, count: int) -> NDArray[np.uint8]:
    return np.fromfile(path, np.uint8, count, offset=start)


class _Reader(GGUFReader):
    """The package's reader reads past the end of a file in silence, and its errors name no tensor."""

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order == "S":
            raise QtrainError("this is a big-endian file; qtrain reads little-endian ones")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            *_, dimensions, (type_id,), (offset,) = field.parts
            if (sizes := GGML_QUANT_SIZES.get(type_id)) is None:
                raise QtrainError(f"{field.name} has the type number {type_id}, which is not supported")
            weights, size = sizes
            if not dimensions.size or not dimensions.all() or dimensions[0] % weights:
                kind, shape = GGMLQuantizationType(type_id).name, dimensions.tolist()[::-1]
                raise QtrainError(f"{field.name} has shape {shape}, which blocks of {kind} cannot fill")
            if int(start_offs) + int(offset) + math.prod(dimensions.tolist()) // weights * size > len(self.data):
                raise QtrainError(f"the file is incomplete: it ends before the tensor {field.name} does")
        super()._build_tensors(start_offs, fields)
