"""How llama.cpp names a model's tensors, and how it orders the rows of q and k."""

import functools
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from qtrain.errors import QtrainError

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # by model_type


def gguf_name(name: str, config: PreTrainedConfig) -> str:
    """Of a tensor that transformers calls `name`."""
    names = _name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    if not (found := names.get_name(name, try_suffixes=(".weight", ".bias"))):
        raise QtrainError(f"a GGUF file has no place for {name}")
    return found


@functools.cache
def _name_map(architecture: str, layers: int) -> Any:
    import gguf  # which only GGUF files need

    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)


def from_file_order(name: str, rows: Tensor, config: PreTrainedConfig) -> Tensor:
    """For Llama alone, the file keeps each rotary pair side by side. transformers keeps it half a head apart."""
    heads = _reordered_heads(name, config)
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) if heads else rows


def to_file_order(name: str, rows: Tensor, config: PreTrainedConfig) -> Tensor:
    heads = _reordered_heads(name, config)
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) if heads else rows


def _reordered_heads(name: str, config: PreTrainedConfig) -> int | None:
    if ARCHITECTURES[config.model_type] != "llama":
        return None
    return {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(name.split(".")[-2])
