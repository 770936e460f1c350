"""Finds the way around a transformers model, inside any wrappers."""

import inspect

from torch import nn
from transformers import PreTrainedModel

from qtrain.errors import QtrainError


def language_model_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any wrappers: PEFT's, DDP's or the compiler's."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise QtrainError(f"expected a transformers or PEFT model, got {type(model).__name__}")


def cache_argument(model: nn.Module) -> str:
    """Its name differs among transformers' releases."""
    return "cache" if "cache" in inspect.signature(language_model_of(model).forward).parameters else "past_key_values"


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By transformers' own list of the blocks that must stay in one piece."""
    kinds = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return {name: module for name, module in model.named_modules() if type(module).__name__ in kinds}
