"""Encodes tensors and writes GGUF files, with the `gguf` package. Importing this imports it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, GGUFWriter, quant_shape_to_byte_shape, quantize
from numpy.typing import NDArray
from torch import Tensor

from qtrain.checkpoints.gguf_file import FLOAT_TYPES, Field, GgufTensor
from qtrain.errors import QtrainError
from qtrain.export.narrowing import narrowed

ENCODED_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")  # it has no encoder for the others

_SCALARS = {
    str: GGUFValueType.STRING,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    bool: GGUFValueType.BOOL,
}


def field(value: Any) -> Field:
    """Of a scalar, or of a list of them. llama.cpp takes a list's integers as signed."""
    if isinstance(value, list):
        return Field(value, [GGUFValueType.ARRAY, *map(GGUFValueType.get_type, value[:1])])
    return Field(value, [_SCALARS[type(value)]])


def encoded(kind: str, shape: tuple[int, ...], values: Callable[[], Tensor]) -> GgufTensor:
    """`values` is called when the tensor is written, so that only one is in memory at a time."""
    stored_type = GGMLQuantizationType[kind]
    if shape[-1] % (block := GGML_QUANT_SIZES[stored_type][0]):
        raise QtrainError(f"its rows of {shape[-1]} are not whole {kind} blocks of {block}; choose F16")

    def read() -> NDArray[np.uint8]:
        rounded = narrowed(values(), FLOAT_TYPES[kind]) if kind in FLOAT_TYPES else values()
        return quantize(rounded.float().cpu().contiguous().numpy(), stored_type).view(np.uint8).ravel()

    return GgufTensor(kind, shape, read)


def write_file(path: Path, fields: Mapping[str, Field], tensors: Mapping[str, GgufTensor]) -> None:
    writer = GGUFWriter(path, fields["general.architecture"].value)
    for key, (value, types) in fields.items():
        # The writer has the first already, aligns in its own way, writes one part, and refuses an empty array.
        if key not in ("general.architecture", "general.alignment") and not key.startswith("split.") and value != []:
            writer.add_key_value(key, value, types[0], types[-1] if len(types) > 1 else None)
    for name, tensor in tensors.items():
        stored_type = GGMLQuantizationType[tensor.kind]
        shape = quant_shape_to_byte_shape(tensor.shape, stored_type)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), tensor.size, stored_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():
            writer.write_tensor_data(tensor.read())
    finally:
        writer.close()
