"""A transformers config from a GGUF file's metadata."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from qtrain.checkpoints.config import build_config
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, GgufFile
from qtrain.checkpoints.gguf_layout import ARCHITECTURES, EMBEDDING, HEAD, ROPE_DIVISORS
from qtrain.errors import QtrainError, located

_SIZES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
_SCALING_KEYS = ("type", "factor", "original_context_length", "finetuned", "yarn_beta_fast", "yarn_beta_slow")
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def read_gguf_config(file: GgufFile) -> PreTrainedConfig:
    family = _architecture(file)
    fields: dict[str, Any] = {name: _size(file, f"{family}.{key}") for name, key in _SIZES.items()}
    heads, embedding = fields["num_attention_heads"], file.tensor(EMBEDDING)
    head_size = _size(file, f"{family}.attention.key_length", fields["hidden_size"] // heads)
    for key in (f"{family}.attention.value_length", f"{family}.rope.dimension_count"):
        if (size := file.get(key, int, head_size)) != head_size:
            raise QtrainError(f"{key} is {size}, but qtrain needs it to be the size of a key, {head_size}")

    fields |= {
        "vocab_size": embedding.shape[0],
        "head_dim": head_size,
        "num_key_value_heads": _size(file, f"{family}.attention.head_count_kv", heads),
        "rms_norm_eps": file.get(f"{family}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(file, f"{family}.rope", head_size, fields["max_position_embeddings"]),
        "tie_word_embeddings": HEAD not in file.tensors,
        "dtype": FLOAT_TYPES.get(embedding.kind, torch.bfloat16),
    }
    if family != "qwen2":  # whose biases are not optional
        fields["attention_bias"] = "blk.0.attn_q.bias" in file.tensors
    if family == "llama":
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in file.tensors
    for name in ("bos", "eos"):
        key = f"tokenizer.ggml.{name}_token_id"
        fields[f"{name}_token_id"] = file.get(key, int) if key in file else None
    with located("the config that its metadata gives"):
        return build_config(fields | {"model_type": family})


def _architecture(file: GgufFile) -> str:
    if file.get("general.type", str, "model") == "adapter":
        raise QtrainError("this is a GGUF adapter, not a model; qtrain reads adapters in PEFT's format")
    if (family := file.get("general.architecture", str)) not in ARCHITECTURES.values():
        raise QtrainError(f"the architecture {family!r} is not supported; qtrain reads llama, qwen2 and qwen3")
    if (experts := file.get(f"{family}.expert_count", int, 0)) > 1:
        raise QtrainError(f"this is a mixture of {experts} experts; qtrain supports dense models only")
    if not file.get(f"{family}.attention.causal", bool, True):
        raise QtrainError(f"{family}.attention.causal is false; qtrain supports causal language models only")
    return family


def _size(file: GgufFile, key: str, default: int | None = None) -> int:
    if (size := file.get(key, int, default)) < 1:
        raise QtrainError(f"{key} is {size}; the file is damaged")
    return size


def _rope(file: GgufFile, prefix: str, head_size: int, positions: int) -> dict[str, Any]:
    """Every form is one of transformers' own, so that a merged model keeps it when it is saved."""
    scaling = f"{prefix}.scaling."
    for key, field in file.fields.items():
        if key.startswith(scaling) and key.removeprefix(scaling) not in _SCALING_KEYS and field.value != 1:
            raise QtrainError(f"{key} is set, a kind of RoPE scaling that is not supported")
    if (kind := file.get(f"{scaling}type", str, "linear")) not in ("none", "linear", "yarn"):
        raise QtrainError(f"{scaling}type is {kind!r}, but qtrain applies only 'linear' and 'yarn'")
    factor = file.get(f"{scaling}factor", float, file.get(f"{prefix}.scale_linear", float, 1.0))
    factor = 1.0 if kind == "none" or not factor else factor
    theta = file.get(f"{prefix}.freq_base", float, 10000.0)

    if ROPE_DIVISORS in file.tensors:
        if kind == "yarn":
            raise QtrainError(f"{ROPE_DIVISORS} together with YaRN scaling is not supported")
        return {"rope_theta": theta} | _divided_rope(_divisors(file, head_size) * factor, theta, positions)
    if factor == 1:
        return {"rope_type": "default", "rope_theta": theta}
    rope = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = _size(file, f"{scaling}original_context_length", positions)
        rope["beta_fast"] = file.get(f"{scaling}yarn_beta_fast", float, 32.0)
        rope["beta_slow"] = file.get(f"{scaling}yarn_beta_slow", float, 1.0)
    return rope


def _divisors(file: GgufFile, head_size: int) -> Tensor:
    stored = file.tensor(ROPE_DIVISORS)
    if stored.kind not in FLOAT_TYPES or stored.shape != (head_size // 2,) or not (stored.floats() > 0).all():
        raise QtrainError(f"{ROPE_DIVISORS} must hold {head_size // 2} positive numbers; the file is damaged")
    return stored.floats().float()


def _divided_rope(divisors: Tensor, theta: float, positions: int) -> dict[str, Any]:
    """Llama 3's settings if they give these divisors. Else LongRoPE, which takes any, with one list for all lengths."""
    low, high, length = _LLAMA_3.values()
    factor = float(divisors.max())
    turns = length * theta ** -(torch.arange(len(divisors)) / len(divisors)) / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if positions > length and torch.allclose(1 / divisors, kept + (1 - kept) / factor, rtol=1e-4, atol=0):
        return {"rope_type": "llama3", "factor": factor} | _LLAMA_3
    return {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": positions,
    }
