"""The cache, and the attention implementation through which transformers' layers reach it."""

import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from qtrain.errors import QtrainError, located
from qtrain.kv.codebooks import Codebooks
from qtrain.kv.generation import wrap_generate
from qtrain.kv.geometry import rotary_module_of
from qtrain.kv.layer import CodedLayer, Options
from qtrain.kv.quantizer import by_head
from qtrain.kv.suitability import unsupported
from qtrain.layers.deferred import ATTENTION, Deferred
from qtrain.model_parts import language_model_of

_UNSUPPORTED = {"softcap": "caps its scores", "s_aux": "has sinks", "dropout": "uses dropout in training"}


class CodebookCache(Cache):
    """A transformers cache that holds a byte for each group of channels. Make one with `load`."""

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        window: int = 32,
        exact_prompt: bool | None = None,
        capacity: int = 0,
    ) -> Self:
        """An empty cache for `model.generate(past_key_values=...)`. `reset()` empties it again.

        The model's attention is switched to an implementation that reads such a cache, and is "sdpa" for any other.
        Its `generate` always uses such a cache when it is given one, whatever `use_cache` says.

        Args:
            path: a file that `qtrain calibrate-kv` wrote for this model. Another model's is refused.
            model: a transformers or PEFT model, dense or quantized.
            window: how many of the latest tokens are read exactly. So is each row's first.
            exact_prompt: whether the tokens of one call see each other exactly. If not, each sees what it would have
                seen had they come one by one. By default they do only in `generate`, so a score has the codes' cost.
            capacity: tokens to make room for at once. Past that, the room grows by a thirty-second at a time.
        """
        for name, value in [("window", window), ("capacity", capacity)]:
            if not isinstance(value, int) or value < 0:
                raise QtrainError(f"{name} is {value!r}, but must be a whole number of at least 0")
        codebooks = Codebooks.read(Path(path).expanduser())
        with located(path):
            codebooks.require_fit(model)
        rotary, options = rotary_module_of(model), Options(window, exact_prompt, capacity)
        _switch_attention(language_model_of(model))
        wrap_generate(language_model_of(model))
        tables = [[by_head(table, codebooks.geometry.head_dim) for table in kind] for kind in codebooks[:2]]
        pairs = enumerate(zip(*tables, strict=True))
        return cls(layers=[CodedLayer(pair, rotary, options, is_first=index == 0) for index, pair in pairs])

    @property
    def nbytes(self) -> int:
        """All that it holds: codes and their spare room, positions, exact tokens and codebooks."""
        return sum(layer.nbytes for layer in self.layers)


def _switch_attention(model: Any) -> None:
    AttentionInterface.register(ATTENTION, _attention)
    AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(ATTENTION)


def _attention(module: nn.Module, query: Tensor, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(key, Deferred):
        return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)
    for name, fault in _UNSUPPORTED.items():
        if torch.is_tensor(kwargs.get(name)) or kwargs.get(name):
            raise unsupported(fault)
    mask, scale = args[0] if args else kwargs["attention_mask"], kwargs.get("scaling") or query.shape[-1] ** -0.5
    return key.attend(query, mask, kwargs.get("position_ids"), scale), None
