"""Block-FP8 checkpoints, as DeepSeek, Qwen and transformers' FineGrainedFP8 write them.

    weight             float8_e4m3fn [N, K]
    weight_scale_inv   [ceil(N / block rows), ceil(K / block columns)]   multiplies the weight, despite its name

The block's size comes from the config. The shapes cannot give it, since the last block may be short.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.checkpoints.quantization import Rounded
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.block_fp8 import BlockFp8, block_fp8_weight
from qtrain_kernels.sizes import ceil_div

_LARGEST_BLOCK = 2**16
_EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # "ue8m0": the byte `s` is worth 2 ** (s - 127)


@dataclass(frozen=True)
class BlockFp8Settings:
    block: tuple[int, int]  # outputs and inputs
    file_stem = "model"

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        if (block := config.get("weight_block_size")) is None:
            raise QtrainError("FP8 with no weight_block_size has a scale per tensor or channel, which is not supported")
        if not isinstance(block, list) or len(block) != 2 or any(type(size) is not int or size < 1 for size in block):
            raise QtrainError(f"weight_block_size is {block!r}, not two positive whole numbers")
        if max(block) > _LARGEST_BLOCK:
            raise QtrainError(f"weight_block_size is {block!r}, and the limit is {_LARGEST_BLOCK:,}")
        for key, supported in [
            ("fmt", ("e4m3",)),
            ("scale_fmt", ("float", "ue8m0")),
            ("activation_scheme", ("dynamic",)),
        ]:
            if (value := config.get(key)) and str(value).lower() not in supported:
                raise QtrainError(f"FP8's {key} is {value!r}; qtrain reads {' and '.join(map(repr, supported))}")
        return cls((block[0], block[1]))

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        for module, shape in shapes.items():
            name, scale_name = f"{module}.weight", f"{module}.weight_scale_inv"
            if scale_name in tensors or (name in tensors and tensors.peek(name).dtype == torch.float8_e4m3fn):
                codes = tensors.take_exactly(name, torch.float8_e4m3fn, shape)
                scales = _take_scales(tensors, scale_name, list(map(ceil_div, shape, self.block)))
                with located(module):
                    weight = block_fp8_weight(codes, scales, self.block)
                yield module, weight

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        return f"{module}.weight", weight.tensors[0].view(torch.float8_e4m3fn)


def rounded_config(model: Rounded) -> dict[str, Any]:
    first, form = next(iter(model.formats.items()))
    if model.is_transposed:
        raise QtrainError(f"{first} is stored transposed, which block-FP8 has no form for; merge with --format dense")
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [form.block_rows, form.block_columns],
        "modules_to_not_convert": model.dense,
    }


def rounded_tensors(form: BlockFp8, tensors: Sequence[Tensor], dtype: str) -> dict[str, Tensor]:
    return {"weight": tensors[0].view(torch.float8_e4m3fn), "weight_scale_inv": form.blocks(tensors).scales}


def _take_scales(tensors: Tensors, name: str, shape: list[int]) -> Tensor:
    if tensors.peek(name).dtype in _EXPONENT_DTYPES:
        tensors = Tensors.of({name: tensors.take(name).view(torch.float8_e8m0fnu).float()})
    return tensors.take_reals(name, shape)
