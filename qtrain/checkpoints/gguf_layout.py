"""How llama.cpp names a model's tensors, and where their values differ from transformers'."""

import functools
import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from qtrain.errors import QtrainError

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
LONG_ROPE = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("short", "long")}
ARCHITECTURES = {  # by the text model's model_type
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
}
_UNMAPPED = {  # the converter names these itself, so the package's map lacks them
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_NORMS_ADD_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")
_BY_VALUE_HEAD = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "ssm_conv1d")


def architecture_of(config: PreTrainedConfig) -> str:
    if (kind := config.get_text_config().model_type) not in ARCHITECTURES:
        raise QtrainError(
            f"qtrain writes GGUF for {', '.join(ARCHITECTURES)}, but not for {kind}. Merge with --format dense, and "
            "give the folder to llama.cpp's convert_hf_to_gguf.py"
        )
    return ARCHITECTURES[kind]


def gguf_name(name: str, config: PreTrainedConfig) -> str:
    """Of a tensor that transformers calls `name`."""
    if (match := re.search(r"\.(\d+)\.(.+)", name)) and match[2] in _UNMAPPED:
        return f"blk.{match[1]}.{_UNMAPPED[match[2]]}"
    names = _name_map(architecture_of(config), config.get_text_config().num_hidden_layers)
    in_text_model = name.replace(".language_model.", ".")
    if not (found := names.get_name(in_text_model, try_suffixes=(".weight", ".bias"))):
        raise QtrainError(f"a GGUF file has no place for {name}")
    return found if found.endswith((".weight", ".bias")) else f"{found}.weight"


def unread_names(config: PreTrainedConfig) -> set[str]:
    """What a file may hold beside the model's tensors. Layers that share keys and values may have their own too."""
    layers = config.num_hidden_layers
    sharing = range(layers - getattr(config, "num_kv_shared_layers", 0), layers)
    own_keys = {f"blk.{layer}.attn_{part}.weight" for layer in sharing for part in ("k", "v", "k_norm")}
    return {ROPE_DIVISORS, *LONG_ROPE.values(), *own_keys}


@functools.cache
def _name_map(architecture: str, layers: int) -> Any:
    import gguf  # which only GGUF files need

    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)


def from_file(name: str, rows: Tensor, config: PreTrainedConfig) -> Tensor:
    """`rows` may be packed, unless the tensor has an `input_order`."""
    for axis, order in enumerate((output_order(name, len(rows), config), input_order(name, config))):
        rows = rows if order is None else rows.index_select(axis, order.argsort().to(rows.device))
    if name.endswith(".ssm_a"):
        return rows.float().neg().log()
    return rows.float() - 1 if _has_one_added(name, config) else rows


def to_file(name: str, values: Tensor, config: PreTrainedConfig) -> Tensor:
    for axis, order in enumerate((output_order(name, len(values), config), input_order(name, config))):
        values = values if order is None else values.index_select(axis, order.to(values.device))
    if name.endswith(".ssm_a"):
        return -values.float().exp()
    return values.float() + 1 if _has_one_added(name, config) else values


def output_order(name: str, outputs: int, config: PreTrainedConfig) -> Tensor | None:
    """transformers' index for each of the file's rows, if they differ."""
    text: Any = config.get_text_config()
    family, role = architecture_of(config), _role(name)
    if family == "llama" and role in ("attn_q", "attn_k"):  # a rotary pair is side by side, not half a head apart
        heads = text.num_attention_heads if role == "attn_q" else text.num_key_value_heads
        return torch.arange(outputs).view(heads, 2, -1).transpose(1, 2).flatten()
    if role in _BY_VALUE_HEAD and (order := _value_order(text, outputs)) is not None:
        keys = outputs - len(order)  # queries and keys come first, and keep their places
        return torch.cat([torch.arange(keys), keys + order])
    return None


def input_order(name: str, config: PreTrainedConfig) -> Tensor | None:
    """The same for its columns."""
    return _value_order(config.get_text_config()) if _role(name) == "ssm_out" else None


def _value_order(text: Any, outputs: int | None = None) -> Tensor | None:
    """In linear attention, the file has each key head's first value head, then each one's second."""
    if (heads := getattr(text, "linear_num_value_heads", 0)) == getattr(text, "linear_num_key_heads", 0):
        return None
    size = 1 if outputs == heads else text.linear_value_head_dim  # gates and decays have one for each head
    return torch.arange(heads * size).view(text.linear_num_key_heads, -1, size).transpose(0, 1).flatten()


def _role(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]


def _has_one_added(name: str, config: PreTrainedConfig) -> bool:
    """Such a norm multiplies by `1 + w`, and the file holds the sum."""
    return architecture_of(config) in _NORMS_ADD_ONE and name.endswith("norm.weight") and _role(name) != "ssm_norm"
