"""How llama.cpp names a model's tensors, and where their values differ from transformers'."""

import functools
import re
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from qtrain.errors import QtrainError

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
ARCHITECTURES = {  # by model_type
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    **dict.fromkeys(("gemma3", "gemma3_text"), "gemma3"),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), "gemma4"),
}
# Gemma 4's. The converter names these itself, so the package's map lacks them.
_ROUTER_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def gguf_name(name: str, config: PreTrainedConfig) -> str:
    """Of a tensor that transformers calls `name`."""
    if (match := re.search(r"\.(\d+)\.(.+)", name)) and match[2] in _ROUTER_SCALES:
        return f"blk.{match[1]}.{_ROUTER_SCALES[match[2]]}"
    names = _name_map(ARCHITECTURES[config.model_type], config.get_text_config().num_hidden_layers)
    in_text_model = name.replace(".language_model.", ".")
    if not (found := names.get_name(in_text_model, try_suffixes=(".weight", ".bias"))):
        raise QtrainError(f"a GGUF file has no place for {name}")
    return found if found.endswith((".weight", ".bias")) else f"{found}.weight"


def unread_names(config: PreTrainedConfig) -> set[str]:
    """What a file may hold beside the model's tensors. Layers that share keys and values may have their own too."""
    layers = config.num_hidden_layers
    sharing = range(layers - getattr(config, "num_kv_shared_layers", 0), layers)
    return {ROPE_DIVISORS} | {f"blk.{layer}.attn_{part}.weight" for layer in sharing for part in ("k", "v", "k_norm")}


@functools.cache
def _name_map(architecture: str, layers: int) -> Any:
    import gguf  # which only GGUF files need

    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)


def from_file(name: str, rows: Tensor, config: PreTrainedConfig) -> Tensor:
    if _has_one_added(name, config):
        return rows.float() - 1
    heads = _reordered_heads(name, config)
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) if heads else rows


def to_file(name: str, rows: Tensor, config: PreTrainedConfig) -> Tensor:
    if _has_one_added(name, config):
        return rows.float() + 1
    heads = _reordered_heads(name, config)
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) if heads else rows


def _has_one_added(name: str, config: PreTrainedConfig) -> bool:
    """Gemma 3's norms multiply by `1 + w`, and the file holds the sum."""
    return ARCHITECTURES[config.model_type] == "gemma3" and name.endswith("norm.weight")


def _reordered_heads(name: str, config: PreTrainedConfig) -> int | None:
    """For Llama alone, the file keeps each rotary pair side by side. transformers keeps it half a head apart."""
    if ARCHITECTURES[config.model_type] != "llama":
        return None
    return {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(name.split(".")[-2])
