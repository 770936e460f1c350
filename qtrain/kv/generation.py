"""What `generate` must do differently when it is given a codebook cache. Other calls pass through."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import Cache, GenerationConfig

from qtrain.errors import QtrainError
from qtrain.kv.layer import CodedLayer


def wrap_generate(model: Any) -> None:
    if getattr(model.generate, "func", None) is not _generate:
        model.generate = partial(_generate, model.generate)


def _generate(
    generate: Callable[..., Any],
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    caches = [value for value in kwargs.values() if isinstance(value, Cache)]  # its name differs by release
    layers = [layer for cache in caches for layer in cache.layers if isinstance(layer, CodedLayer)]
    if not layers:
        return generate(inputs, generation_config, *args, **kwargs)

    given = (kwargs.get("attention_mask"), kwargs.get("inputs_embeds"), kwargs.get("input_ids"), inputs)
    _require_new_tokens(layers[0].get_seq_length(), next((each.shape[1] for each in given if each is not None), 1))
    # Without `use_cache`, each step would feed the cache the whole text again.
    if generation_config is None or "use_cache" in kwargs:
        kwargs["use_cache"] = True
    else:
        generation_config = copy.copy(generation_config)
        generation_config.use_cache = True
    try:
        for layer in layers:
            layer.is_generating = True
        return generate(inputs, generation_config, *args, **kwargs)
    finally:
        for layer in layers:
            layer.is_generating = False


def _require_new_tokens(held: int, length: int) -> None:
    """transformers takes the prompt to begin with what the cache holds, and does not check that any of it is left."""
    if held and length <= held:
        raise QtrainError(
            f"the cache already holds {held} tokens, and this prompt has only {length}; reset() it for a new prompt, "
            "or pass the whole text so far and at least one more token"
        )
