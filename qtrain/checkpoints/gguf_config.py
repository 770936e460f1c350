"""A transformers config from a GGUF file's metadata."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from qtrain.checkpoints.config import build_config
from qtrain.checkpoints.gguf_experts import expert_fields, has_experts
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, GgufFile
from qtrain.checkpoints.gguf_gemma import gemma2_fields, gemma3_fields, gemma4_fields
from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD
from qtrain.checkpoints.gguf_rope import read_head_size, read_rope
from qtrain.errors import QtrainError, located

SIZES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
}
LINEAR_ATTENTION = {
    "linear_conv_kernel_dim": "conv_kernel",
    "linear_key_head_dim": "state_size",
    "linear_num_key_heads": "group_count",
    "linear_num_value_heads": "time_step_rank",
}


def read_gguf_config(file: GgufFile) -> PreTrainedConfig:
    family = _architecture(file)
    fields: dict[str, Any] = {name: file.get_size(f"{family}.{key}") for name, key in SIZES.items()}
    if (count := fields["num_hidden_layers"]) > len(file.tensors):
        raise QtrainError(f"{family}.block_count is {count}, but there are only {len(file.tensors)} tensors")
    fields["num_hidden_layers"] -= file.get(f"{family}.nextn_predict_layers", int, 0)
    embedding = file.tensor(EMBEDDING)
    head_size = read_head_size(file, family, fields["hidden_size"] // fields["num_attention_heads"])
    fields |= {
        "vocab_size": embedding.shape[0],
        "head_dim": head_size,
        "rms_norm_eps": file.get(f"{family}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": read_rope(file, family, head_size, fields["max_position_embeddings"]),
        "tie_word_embeddings": HEAD not in file.tensors,
        "dtype": FLOAT_TYPES.get(embedding.kind, torch.bfloat16),
    }
    fields |= {f"{role}_token_id": file.get_optional(f"tokenizer.ggml.{role}_token_id", int) for role in ("bos", "eos")}
    fields |= _FAMILIES[family](file, family, fields)
    with located("the config that its metadata gives"):
        return build_config(fields)


def _llama_fields(file: GgufFile, family: str, common: dict[str, Any]) -> dict[str, Any]:
    fields = {
        "model_type": family,
        "intermediate_size": file.get_size(f"{family}.feed_forward_length"),
        "num_key_value_heads": file.get_size(f"{family}.attention.head_count_kv", common["num_attention_heads"]),
    }
    if family not in ("qwen2", "phi3"):  # whose biases are not optional
        fields["attention_bias"] = "blk.0.attn_q.bias" in file.tensors
    if family == "llama":
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in file.tensors
    if family == "llama" and has_experts(file, family):
        del fields["attention_bias"], fields["mlp_bias"]
        fields |= {"model_type": "mixtral"} | expert_fields(file, family, "num_local_experts", "num_experts_per_tok")
    return fields


def _qwen3_moe_fields(file: GgufFile, family: str, common: dict[str, Any]) -> dict[str, Any]:
    return {
        **_llama_fields(file, family, common),
        **expert_fields(file, family, "num_experts", "num_experts_per_tok", "moe_intermediate_size"),
        "model_type": "qwen3_moe",
        "norm_topk_prob": True,  # no file says so, but llama.cpp always does
    }


def _phi3_fields(file: GgufFile, family: str, common: dict[str, Any]) -> dict[str, Any]:
    """With no window, since llama.cpp ignores the file's."""
    original = common["rope_parameters"].get("original_max_position_embeddings", common["max_position_embeddings"])
    return _llama_fields(file, family, common) | {"original_max_position_embeddings": original, "pad_token_id": None}


def _qwen3_5_fields(file: GgufFile, family: str, common: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {name: file.get_size(f"{family}.ssm.{key}") for name, key in LINEAR_ATTENTION.items()}
    period = file.get_size(f"{family}.full_attention_interval", 4)
    kinds = ["linear" if (layer + 1) % period else "full" for layer in range(common["num_hidden_layers"])]
    sections = file.get_list(f"{family}.rope.dimension_sections", int)[:3]
    fields |= {
        "num_key_value_heads": file.get_size(f"{family}.attention.head_count_kv"),
        "linear_value_head_dim": fields["linear_key_head_dim"],
        "layer_types": [f"{kind}_attention" for kind in kinds],
        "rope_parameters": common["rope_parameters"] | {"mrope_section": sections, "mrope_interleaved": True},
    }
    if family == "qwen35":
        return fields | {"model_type": "qwen3_5_text", "intermediate_size": file.get_size("qwen35.feed_forward_length")}
    return fields | {
        **expert_fields(file, family, "num_experts", "num_experts_per_tok", "moe_intermediate_size"),
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": file.get_size(f"{family}.expert_shared_feed_forward_length"),
    }


# By `general.architecture`: what each adds to the fields that all have.
_FAMILIES = {
    "llama": _llama_fields,
    "qwen2": _llama_fields,
    "qwen3": _llama_fields,
    "qwen3moe": _qwen3_moe_fields,
    "qwen35": _qwen3_5_fields,
    "qwen35moe": _qwen3_5_fields,
    "phi3": _phi3_fields,
    "gemma2": gemma2_fields,
    "gemma3": gemma3_fields,
    "gemma4": gemma4_fields,
}
_WITH_EXPERTS = ("llama", "qwen3moe", "qwen35moe", "gemma4")


def _architecture(file: GgufFile) -> str:
    if file.get("general.type", str, "model") == "adapter":
        raise QtrainError("this is a GGUF adapter, not a model; qtrain reads adapters in PEFT's format")
    if (family := file.get("general.architecture", str)) not in _FAMILIES:
        raise QtrainError(f"the architecture {family!r} is not supported; qtrain reads {', '.join(_FAMILIES)}")
    if has_experts(file, family) and family not in _WITH_EXPERTS:
        raise QtrainError(f"{family}.expert_count is set, but qtrain reads experts only in {', '.join(_WITH_EXPERTS)}")
    if not file.get(f"{family}.attention.causal", bool, True):
        raise QtrainError(f"{family}.attention.causal is false; qtrain supports causal language models only")
    return family
