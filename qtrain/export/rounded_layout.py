"""Chooses the kind of checkpoint that holds a base which was rounded at load."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.compressed_writer import compressed_config, compressed_weight, schemes_by_bits
from qtrain.checkpoints.rounding import described, rounded_config, rounded_tensors
from qtrain.errors import QtrainError
from qtrain.formats.base import Format, Weight
from qtrain.quantize.vllm_rules import why_not_block_fp8, why_not_compressed


class Layout(NamedTuple):
    config: dict[str, Any]  # the `quantization_config`
    tensors: Callable[[Weight], dict[str, Tensor]]  # one layer's, by their names within it
    why_not_vllm: str | None  # as far as the layers decide that


def choose_layout(
    skeleton: PreTrainedModel,
    layers: Mapping[str, Format | None],
    stored_names: Mapping[str, str],
    dtype: str,
    as_gptq: bool,
) -> Layout:
    """Integers go into compressed-tensors if vLLM would load that, and else into GPTQ. Their values are the same.

    GPT-2's stay in GPTQ: from compressed-tensors, transformers would load random weights, and only warn.
    """
    model = described(skeleton, layers, dtype)
    shapes = {name: (form.out_features, form.in_features) for name, form in model.formats.items()}
    reason = None
    if not as_gptq and (by_bits := schemes_by_bits(model.formats.values())):
        schemes = dict.fromkeys(model.dense) | {name: by_bits[form.bits] for name, form in model.formats.items()}
        if not (reason := why_not_compressed(schemes, shapes)) and not model.is_transposed:
            config = compressed_config(schemes, stored_names, model.head)
            return Layout(config, partial(compressed_weight, schemes=by_bits), None)
    config = rounded_config(model)
    if as_gptq and config["quant_method"] != "gptq":
        raise QtrainError(f"layout is gptq, but GPTQ cannot hold {next(iter(model.formats.values())).name}; drop it")
    if block := config.get("weight_block_size"):
        reason = why_not_block_fp8(shapes, model.dense, block[0])
    return Layout(config, partial(rounded_tensors, dtype=dtype), reason)
