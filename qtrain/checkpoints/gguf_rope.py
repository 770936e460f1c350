"""transformers' `rope_parameters` from a GGUF file's metadata and its table of divisors."""

import math
from typing import Any

import torch
from torch import Tensor

from qtrain.checkpoints.gguf_file import FLOAT_TYPES, GgufFile
from qtrain.checkpoints.gguf_layout import LONG_ROPE, ROPE_DIVISORS
from qtrain.errors import QtrainError

_SCALING_KEYS = ("type", "factor", "original_context_length", "finetuned", "yarn_beta_fast", "yarn_beta_slow")
_TURN_IN_PART = ("phi3", "qwen35", "qwen35moe")
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_STOPPED = 1e29  # the converter divides by 1e30 the frequencies of channels that do not turn


def read_head_size(file: GgufFile, family: str, default: int | None = None, suffix: str = "") -> int:
    """One size for keys, values and, in most families, rotation."""
    head_size = file.get_size(f"{family}.attention.key_length{suffix}", default)
    others = ["attention.value_length"] + ["rope.dimension_count"] * (family not in _TURN_IN_PART)
    for key in (f"{family}.{name}{suffix}" for name in others):
        if (size := file.get(key, int, head_size)) != head_size:
            raise QtrainError(f"{key} is {size}, but qtrain needs it to be the size of a key, {head_size}")
    return head_size


def read_rope(file: GgufFile, family: str, head_size: int, positions: int) -> dict[str, Any]:
    """Every form is one of transformers' own, so that a merged model keeps it when it is saved."""
    if (turned := file.get_size(f"{family}.rope.dimension_count", head_size)) > head_size:
        raise QtrainError(f"{family}.rope.dimension_count is {turned}, but a head has only {head_size} channels")
    read = _long_rope if LONG_ROPE["long_factor"] in file.tensors else _scaled_rope
    share = {"partial_rotary_factor": turned / head_size} if family in _TURN_IN_PART else {}
    return read(file, f"{family}.rope", turned, positions) | share


def _long_rope(file: GgufFile, prefix: str, turned: int, positions: int) -> dict[str, Any]:
    original = file.get_size(f"{prefix}.scaling.original_context_length", positions)
    return {name: _divisors(file, key, turned).tolist() for name, key in LONG_ROPE.items()} | {
        "rope_type": "longrope",
        "rope_theta": file.get(f"{prefix}.freq_base", float, 10000.0),
        "factor": max(positions / original, 1.0),
        "attention_factor": file.get(f"{prefix}.scaling.attn_factor", float, 1.0),
        "original_max_position_embeddings": original,
    }


def _scaled_rope(file: GgufFile, prefix: str, turned: int, positions: int) -> dict[str, Any]:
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
        return {"rope_theta": theta} | _divided_rope(_divisors(file, ROPE_DIVISORS, turned) * factor, theta, positions)
    if factor == 1:
        return {"rope_type": "default", "rope_theta": theta}
    rope = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = file.get_size(f"{scaling}original_context_length", positions)
        rope["beta_fast"] = file.get(f"{scaling}yarn_beta_fast", float, 32.0)
        rope["beta_slow"] = file.get(f"{scaling}yarn_beta_slow", float, 1.0)
    return rope


def _divisors(file: GgufFile, key: str, turned: int) -> Tensor:
    stored = file.tensor(key)
    if stored.kind not in FLOAT_TYPES or stored.shape != (turned // 2,) or not (stored.floats() > 0).all():
        raise QtrainError(f"{key} must hold {turned // 2} positive numbers; the file is damaged")
    return stored.floats().float()


def _divided_rope(divisors: Tensor, theta: float, positions: int) -> dict[str, Any]:
    """Gemma 4's or Llama 3's settings if they give these divisors. Else LongRoPE, which takes any."""
    turning = int((divisors < _STOPPED).sum())
    if turning < len(divisors) and len(factors := divisors[:turning].unique()) == 1:
        rope = {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}
        return rope if factors.item() == 1 else rope | {"factor": factors.item()}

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
