"""Chooses the layout of GPTQ's codes: compressed-tensors if vLLM would load that, and else GPTQ's own."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints.compressed_writer import dividing_group
from qtrain.quantize.gptq import CompressedGptq, Gptq
from qtrain.quantize.source import Source
from qtrain.quantize.vllm_rules import why_not_compressed, why_not_settings

logger = logging.getLogger(__name__)


def for_vllm(method: Gptq, source: Source, keep_dense: Sequence[str]) -> tuple[Gptq, str | None]:
    """The method to run, and why it stays as it was, if it does."""
    if any(isinstance(module, Conv1D) for module in source.model.modules()):
        # From compressed-tensors, transformers would load GPT-2 with random weights, and only warn.
        return method, why_not_settings(method.reader)
    layers = source.layers(source.choose(keep_dense)[0].values())
    shapes = {name: shape for name, shape in layers.items() if shape}
    fitted = CompressedGptq(**asdict(method))
    if method.group_size > 0:
        fitted = replace(fitted, group_size=dividing_group([method.group_size], (n for _, n in shapes.values())))
    if reason := why_not_compressed(fitted.schemes(layers), shapes):
        return method, reason
    if fitted.group_size != method.group_size:
        logger.warning(
            f"Groups have {fitted.group_size} inputs and not {method.group_size}, since vLLM needs a size up to 128 "
            f"that divides every layer's. --layout gptq keeps {method.group_size}."
        )
    return fitted, None
