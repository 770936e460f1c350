"""How llama.cpp names a model's tensors, and how it orders the rows of q and k."""

import re

from torch import Tensor
from transformers import PreTrainedConfig

from qtrain.errors import QtrainError

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # by model_type

_OUTER_MODULES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def gguf_name(name: str) -> str:
    """Of a tensor that transformers calls `name`."""
    module, _, attribute = name.rpartition(".")
    if module in _OUTER_MODULES:
        return f"{_OUTER_MODULES[module]}.{attribute}"
    if (match := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module)) and match[2] in _LAYER_MODULES:
        return f"blk.{match[1]}.{_LAYER_MODULES[match[2]]}.{attribute}"
    raise QtrainError(f"a GGUF file has no place for {name}")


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
