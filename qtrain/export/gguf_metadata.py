"""A GGUF file's metadata from a transformers model: the inverse of `checkpoints.gguf_config`."""

from typing import Any

import torch
from torch import Tensor

from qtrain.checkpoints.gguf_config import LINEAR_ATTENTION, SIZES
from qtrain.checkpoints.gguf_gemma import FULL, SLIDING
from qtrain.checkpoints.gguf_layout import LONG_ROPE, ROPE_DIVISORS
from qtrain.errors import QtrainError

_NEVER_TURNS = 1e30  # as a divisor of a frequency
_CONFIG_KEYS = {  # each is written if the config has it
    **SIZES,
    **{name: f"ssm.{key}" for name, key in LINEAR_ATTENTION.items()},
    "intermediate_size": "feed_forward_length",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}


def describe(decoder: Any, family: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The fields under `family`, and the tables that RoPE needs beside the weights."""
    config = decoder.config.to_dict()
    fields = {key: config[name] for name, key in _CONFIG_KEYS.items() if config.get(name) is not None}
    size = [layer.self_attn.head_dim for layer in decoder.layers if hasattr(layer, "self_attn")][-1]
    if family in ("qwen2", "phi3") and size * config["num_attention_heads"] != config["hidden_size"]:
        raise QtrainError(f"llama.cpp needs {family}'s heads to add up to its width, but head_dim is {size}")
    rope, tables = _rope(decoder, family)
    fields |= {"attention.key_length": size, "attention.value_length": size} | rope

    if family.startswith("gemma"):
        fields |= _gemma(decoder, family)
    elif family.startswith("qwen35"):
        fields |= _qwen3_5(decoder)
    elif window := config.get("sliding_window"):  # which llama.cpp ignores, so the two agree only up to there
        fields["context_length"] = min(fields["context_length"], window)
    if family == "phi3":
        fields["attention.sliding_window"] = 0  # older readers require the key
    return {f"{family}.{key}": value for key, value in fields.items()}, tables


def _gemma(decoder: Any, family: str) -> dict[str, Any]:
    config = decoder.config
    fields = {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": _period(config.layer_types),
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }
    if family == "gemma2":
        if not (config.attn_logit_softcapping and config.final_logit_softcapping):
            raise QtrainError("llama.cpp always caps Gemma 2's scores and logits, but this model does not")
        return fields | {"attn_logit_softcapping": float(config.attn_logit_softcapping)}
    fields["rope.freq_base_swa"] = float(config.rope_parameters[SLIDING]["rope_theta"])
    if family == "gemma3":
        return fields

    attentions = [layer.self_attn for layer in decoder.layers]
    sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return fields | {
        **dict.fromkeys(sizes, attentions[0].head_dim),
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config.layer_types],
        "attention.head_count_kv": [config.num_attention_heads // own.num_key_value_groups for own in attentions],
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", None) or 0,
        "feed_forward_length": [layer.mlp.intermediate_size for layer in decoder.layers],
    }


def _qwen3_5(decoder: Any) -> dict[str, Any]:
    config = decoder.config
    return {
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": _period(config.layer_types),
        "rope.dimension_sections": [*decoder.rotary_emb.mrope_section, 0],
    }


def _period(kinds: list[str]) -> int:
    return [*kinds, FULL].index(FULL) + 1


def _rope(decoder: Any, family: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Of the layers that have no window."""
    rotary, rope = decoder.rotary_emb, decoder.config.rope_parameters
    rope, frequencies = (rope[FULL], rotary.full_attention_inv_freq) if FULL in rope else (rope, rotary.inv_freq)
    kind, theta, pairs = rope["rope_type"], float(rope["rope_theta"]), len(frequencies)
    fields: dict[str, Any] = {"freq_base": theta, "dimension_count": 2 * pairs}
    tables = {}
    if original := rope.get("original_max_position_embeddings"):
        fields["scaling.original_context_length"] = original

    if kind in ("linear", "yarn"):
        fields |= {"scaling.type": kind, "scaling.factor": float(rope["factor"])}
        fields |= {f"scaling.yarn_{name}": float(rope[name]) for name in ("beta_fast", "beta_slow") if rope.get(name)}
    elif kind == "longrope" and family == "phi3":
        fields["scaling.attn_factor"] = float(rotary.attention_scaling)
        tables = {key: torch.tensor(rope[name], dtype=torch.float32) for name, key in LONG_ROPE.items()}
    elif (kind, family) == ("llama3", "llama") or (family == "gemma4" and kind in ("proportional", "default")):
        unscaled = 1 / theta ** (torch.arange(pairs) / pairs)
        divisors = torch.where(frequencies > 0, unscaled / frequencies, _NEVER_TURNS)
        tables = {ROPE_DIVISORS: divisors if kind == "llama3" else divisors.round(decimals=4)}
    elif kind != "default":
        raise QtrainError(f"llama.cpp has no RoPE of the type {kind} for {family}")
    return {f"rope.{key}": value for key, value in fields.items()}, tables
