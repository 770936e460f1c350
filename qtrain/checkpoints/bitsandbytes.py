"""bitsandbytes' 4-bit checkpoints, NF4 and FP4. Each layer describes itself, so the config says little.

    weight                                  [bytes, 1]      the codes, flattened by rows, the first in the high nibble
    weight.quant_map                        float32 [16]    the value of each code
    weight.absmax                           [blocks]        float32 scales, or uint8 codes under double quantization
    weight.nested_quant_map                 float32 [256]   the value of each of those codes
    weight.nested_absmax                    float32         a scale for each block of scales
    weight.quant_state.bitsandbytes__KIND   uint8           JSON: the shape, the blocks' sizes and the scales' offset

Blocks run on from one row into the next.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.checkpoints.quantization import Rounded
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.nf4 import Nf4, nf4_weight
from qtrain_kernels.bit_packing import unpack
from qtrain_kernels.nf4 import Nested
from qtrain_kernels.sizes import ceil_div

_KINDS = ("nf4", "fp4")
_LARGEST_BLOCK = 2**15  # bitsandbytes stops at 4,096
_STATE = "quant_state.bitsandbytes__"


@dataclass(frozen=True)
class BitsandbytesSettings:
    kind: str
    file_stem = "model"

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        if config.get("load_in_8bit") or config.get("_load_in_8bit"):
            raise QtrainError("bitsandbytes' 8-bit format (load_in_8bit) is not supported; qtrain reads NF4 and FP4")
        if (kind := str(config.get("bnb_4bit_quant_type", "fp4")).lower()) not in _KINDS:
            raise QtrainError(f"bnb_4bit_quant_type is {kind!r}; qtrain reads 'nf4' and 'fp4'")
        return cls(kind)

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        for module, shape in shapes.items():
            name = f"{module}.weight"
            kinds = [kind for kind in _KINDS if f"{name}.{_STATE}{kind}" in tensors]
            if kinds or f"{name}.absmax" in tensors:
                yield module, _read_weight(tensors, name, kinds[0] if kinds else self.kind, shape)

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        new = stored.peek(f"{module}.weight").clone(memory_format=torch.contiguous_format)  # for its dtype and padding
        pairs = _pairs(weight.tensors[0], weight.format.in_features).flatten()
        new.view(-1).view(torch.uint8)[: len(pairs)] = pairs
        return f"{module}.weight", new


def rounded_config(model: Rounded) -> dict[str, Any]:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": model.dtype,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": model.dense,
    }


def rounded_tensors(form: Nf4, tensors: Sequence[Tensor], dtype: str) -> dict[str, Tensor]:
    stored = form.codes(tensors)
    assert stored.nested is not None
    state = {
        "quant_type": form.kind,
        "blocksize": form.block_size,
        "dtype": dtype,
        "shape": [form.out_features, form.in_features],
        "nested_blocksize": form.nested_span // form.block_size,
        "nested_dtype": "float32",
        "nested_offset": stored.nested.offset.item(),
    }
    return {
        "weight": _pairs(stored.words, form.in_features),
        "weight.absmax": stored.scales.T.flatten()[:: form.block_size // stored.group_size],
        "weight.quant_map": stored.table.clone(),
        "weight.nested_absmax": stored.nested.scales,
        "weight.nested_quant_map": stored.nested.table,
        f"weight.{_STATE}{form.kind}": torch.tensor(list(json.dumps(state).encode())).byte(),
    }


def _pairs(words: Tensor, in_features: int) -> Tensor:
    """The codes as they are stored, `[bytes, 1]`."""
    codes = unpack(words, 4, in_features).to(torch.uint8).T.flatten()
    high, low = F.pad(codes, (0, len(codes) % 2)).view(-1, 2).split(1, dim=1)
    return high << 4 | low


def _read_weight(tensors: Tensors, name: str, kind: str, shape: tuple[int, int]) -> Weight:
    stored = tensors.take(state_name := f"{name}.{_STATE}{kind}")
    with located(state_name):
        state = _parse_state(stored, kind, shape)
    block_size = state["blocksize"]
    block_count = ceil_div(math.prod(shape), block_size)
    codes, table = _take_codes(tensors, name, shape), tensors.take_reals(f"{name}.quant_map", (16,))
    if "nested_blocksize" not in state:
        return nf4_weight(kind, codes, table, tensors.take_reals(f"{name}.absmax", (block_count,)), block_size)

    nested = Nested(
        tensors.take_reals(f"{name}.nested_quant_map", (256,)),
        tensors.take_reals(f"{name}.nested_absmax", (ceil_div(block_count, state["nested_blocksize"]),)),
        torch.tensor([state["nested_offset"]], dtype=torch.float32),
        block_size * state["nested_blocksize"],
    )
    absmax = tensors.take_exactly(f"{name}.absmax", torch.uint8, (block_count,))
    return nf4_weight(kind, codes, table, absmax, block_size, nested)


def _parse_state(stored: Tensor, kind: str, shape: tuple[int, int]) -> dict[str, Any]:
    try:
        state = json.loads(stored.numpy().tobytes()) if stored.dtype == torch.uint8 else None
    except (ValueError, RecursionError) as error:
        raise QtrainError(f"it is not valid JSON: {error}") from error
    if not isinstance(state, dict):
        raise QtrainError("it must hold the bytes of a JSON object")
    if state.get("quant_type") != kind:
        raise QtrainError(f"quant_type is {state.get('quant_type')!r}, not {kind!r}")
    if state.get("shape") != list(shape):
        raise QtrainError(f"the shape is {state.get('shape')}, but config.json implies {list(shape)}")
    is_nested = any(key.startswith("nested_") for key in state)
    for key in ("blocksize", "nested_blocksize") if is_nested else ("blocksize",):
        if type(state.get(key)) is not int or state[key] < 1:
            raise QtrainError(f"{key} is {state.get(key)!r}, not a positive whole number")
        if state[key] > _LARGEST_BLOCK:
            raise QtrainError(f"{key} is {state[key]}, and the limit is {_LARGEST_BLOCK:,}")
    offset = state.get("nested_offset")
    if is_nested and not (isinstance(offset, int | float) and abs(offset) <= torch.finfo(torch.float32).max):
        raise QtrainError(f"nested_offset is {offset!r}, not a finite number")
    return state


def _take_codes(tensors: Tensors, name: str, shape: tuple[int, int]) -> Tensor:
    """Under any `bnb_4bit_quant_storage` the bytes are the same, padded to a whole element."""
    stored, count = tensors.take(name), math.prod(shape)
    if stored.numel() != (expected := ceil_div(count, 2 * stored.itemsize)):
        raise QtrainError(f"{name} has shape {list(stored.shape)}, but {count} codes take [{expected}, 1]")
    pairs = stored.flatten().view(torch.uint8)
    return torch.stack([pairs >> 4, pairs & 0xF], dim=1).flatten()[:count].view(shape)
