"""The standard checkpoint that holds a base which was rounded as it loaded: GPTQ, bitsandbytes or block-FP8."""

import json
import re
import statistics
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints.skeleton import linear_shapes
from qtrain.errors import QtrainError
from qtrain.export.layouts import nibble_pairs
from qtrain.formats.base import Format, Weight
from qtrain.formats.block_fp8 import BlockFp8
from qtrain.formats.gptq import write_gptq
from qtrain.formats.grouped_int import GroupedInt
from qtrain.formats.nf4 import Nf4
from qtrain.quantize.gptq import Gptq
from qtrain_kernels.bit_packing import unpack


def rounded_settings(skeleton: PreTrainedModel, formats: dict[str, Format], dtype: str) -> dict[str, Any]:
    """The `quantization_config`. `dtype` names the dense checkpoint's."""
    (first, form), *others = formats.items()
    for name, other in others:
        if type(other) is not type(form):
            raise QtrainError(
                f"{first} is {form.name} and {name} is {other.name}, and no one format holds both; "
                "merge with --format dense, or round all layers to nf4, to fp8, or to int4 and int8"
            )
    dense = [name for name in linear_shapes(skeleton) if name not in formats]
    if isinstance(form, GroupedInt):
        head = next(name for name, part in skeleton.named_modules() if part is skeleton.get_output_embeddings())
        return _gptq_settings(formats, [name for name in dense if name != head]) | {"lm_head": head in formats}
    if isinstance(form, Nf4):
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": form.kind,
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": dtype,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": dense,
        }
    assert isinstance(form, BlockFp8)
    if isinstance(skeleton.get_submodule(first), Conv1D):
        raise QtrainError(f"{first} is stored transposed, which block-FP8 has no form for; merge with --format dense")
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [form.block_rows, form.block_columns],
        "modules_to_not_convert": dense,
    }


def rounded_tensors(weight: Weight, dtype: str) -> dict[str, Tensor]:
    """One layer's, by their names within it."""
    form, inputs = weight.format, weight.format.in_features
    if isinstance(form, GroupedInt):
        stored, groups = form.codes(weight.tensors), torch.arange(inputs) // form.group_size
        return write_gptq(
            unpack(stored.words, form.bits, inputs), stored.scales, stored.zeros, groups, form.bits, "gptq_v2"
        )
    if isinstance(form, Nf4):
        return _bitsandbytes_tensors(form, weight, dtype)
    assert isinstance(form, BlockFp8)
    blocks = form.blocks(weight.tensors)
    return {"weight": blocks.codes.view(torch.float8_e4m3fn), "weight_scale_inv": blocks.scales}


def _gptq_settings(formats: dict[str, Format], dense: list[str]) -> dict[str, Any]:
    methods = {}
    for name, form in formats.items():
        assert isinstance(form, GroupedInt)
        methods[name] = method = Gptq(form.bits, form.group_size, act_order=False, symmetric=False, damping=0.01)
        if form.out_features % method.multiples[0] or form.in_features % method.multiples[1]:
            raise QtrainError(
                f"{name} is {form.out_features} by {form.in_features}, which at {form.bits} bits does not fill GPTQ's "
                "32-bit words; merge with --format dense"
            )
    usual = statistics.mode(methods.values())
    settings = usual.to_config(dense)
    for name, method in methods.items():
        if method != usual:
            own = {"bits": method.bits, "group_size": method.group_size}
            settings.setdefault("dynamic", {})[f"+:{re.escape(name)}$"] = own
    return settings


def _bitsandbytes_tensors(form: Nf4, weight: Weight, dtype: str) -> dict[str, Tensor]:
    stored = form.codes(weight.tensors)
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
        "weight": nibble_pairs(weight),
        "weight.absmax": stored.scales.T.flatten()[:: form.block_size // stored.group_size],
        "weight.quant_map": stored.table.clone(),
        "weight.nested_absmax": stored.nested.scales,
        "weight.nested_quant_map": stored.nested.table,
        f"weight.quant_state.bitsandbytes__{form.kind}": torch.tensor(list(json.dumps(state).encode())).byte(),
    }
