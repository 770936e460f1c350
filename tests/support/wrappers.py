"""Tiny multimodal models, and decoders whose layers are not Llama's."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support.models import VOCABULARY, tiny_model
from support.tokenizer import tiny_tokenizer

_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_SHARING = _WINDOWED | {"layer_types": 2 * _WINDOWED["layer_types"], "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARING |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8}


def _three_axes(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


DECODERS = {
    "gemma2": _WINDOWED | {"attn_logit_softcapping": 0.5},
    "gemma3_text": _WINDOWED,
    "gemma3n_text": _SHARING | {"laurel_rank": 16, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARING | {"global_head_dim": 64},
    "qwen3_5_text": _DELTA_NET | _three_axes(2, 1, 1),
    "phi3": {},
    "granite": {"embedding_multiplier": 2.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "olmo3": _WINDOWED,
    "smollm3": {"no_rope_layer_interval": 2},
    "ministral3": {},
    "glm4": {},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "nemotron_h": _MAMBA | {"layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3},
}

_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 32}
_TEXT |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "initializer_range": 0.1}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _TOWER | {"image_size": 8, "patch_size": 4}
_QWEN = {"hidden_size": 32, "intermediate_size": 48, "depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2}

# The text config, the vision config and the wrapper's own fields.
WRAPPERS = {
    "gemma3": (DECODERS["gemma3_text"], _PATCHES, {"mm_tokens_per_image": 4}),
    "gemma4": (
        DECODERS["gemma4_text"],
        _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 4},
        {"audio_config": None},
    ),
    "qwen3_5": (DECODERS["qwen3_5_text"], _QWEN | {"num_position_embeddings": 4}, {}),
    "mistral3": ({"model_type": "ministral3"}, _PATCHES | {"head_dim": 16}, {}),
    "qwen2_5_vl": ({"head_dim": 16} | _three_axes(4, 2, 2), _QWEN | {"fullatt_block_indexes": [0]}, {}),
    "qianfan_ocr": ({"model_type": "qwen3"}, _PATCHES, {}),  # whose tower's q, k and v are stored as one
    "qwen3_vl": (_three_axes(8, 4, 4), _QWEN | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}, {}),
}


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MIXTURES = {"qwen3_5_moe": (WRAPPERS["qwen3_5"][0] | _EXPERTS, *WRAPPERS["qwen3_5"][1:])}


def tiny_family(family):
    if family in DECODERS:
        return tiny_model(family, **DECODERS[family])
    text, vision, own = (WRAPPERS | _MIXTURES)[family]
    config = AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=dict(vision), **own)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def write_family(folder, family):
    """Under the names that such checkpoints are published with. Returns the model."""
    (model := tiny_family(family)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def in_tower(name):
    return "language_model" not in name and "lm_head" not in name
