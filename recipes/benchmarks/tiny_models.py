"""A tiny configuration of any causal family in transformers, which keeps each kind of layer that the family has."""

import copy
import dataclasses
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

HIDDEN, HEADS, HEAD, VOCABULARY, WINDOW = 64, 4, 16, 320, 5
WRAPPERS = ("gemma3", "gemma4", "qwen3_5", "mistral3", "qwen2_5_vl", "qwen3_vl", "lfm2_vl", "emu3", "mllama")
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "decoder_layers", "depth")

# Each size, with the names that families give it. A field that defaults to None or 0 keeps that.
NAMES_BY_SIZE = {
    HIDDEN: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size
        output_embedding_size word_embed_proj_dim out_hidden_size projector_hidden_size projector_input_dim
        projector_output_dim vision_output_dim adapter_out_dim hidden_size_global shape_embed_dim
        pronunciation_embed_dim num_position_embeddings position_embedding_size""",
    2 * HIDDEN: """intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff
        dff dim_ff d_inner feed_forward_size mlp_dim dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size shared_intermediate_size mamba_d_ssm""",
    32: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size router_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank
        hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank block_multiple_of index_head_dim
        indexer_head_dim mamba_head_dim image_size output_channels nemo_conv_channels""",
    HEAD: """head_dim swa_head_dim v_head_dim qk_nope_head_dim d_head d_kv dim_head kv_channels attention_head_size
        linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size""",
    8: "qk_rope_head_dim rotary_dim patch_size",
    HEADS: """num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads
        linear_num_heads linear_num_value_heads mamba_n_heads mamba_num_heads n_mamba_heads index_n_heads
        indexer_n_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num chunk_size
        mamba_chunk_size mm_tokens_per_image""",
    2: """swa_num_key_value_heads linear_num_key_heads n_groups o_groups encoder_layers num_encoder_layers
        num_decoder_layers num_experts_per_tok num_experts_per_token moe_k moe_topk attn_layer_period""",
    1: "n_group num_expert_group topk_group first_k_dense_replace attn_layer_offset",
    WINDOW: """sliding_window sliding_window_size attention_window_size attention_chunk_size
        local_attention_window_len""",
    VOCABULARY: """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input ngram_vocab_size_base
        shape_vocab_size encoder_hash_byte_group_vocab""",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
# Set wherever a family has the field. The multipliers default to 1, which would hide them.
SETTINGS = {"num_key_value_heads": 2, "is_decoder": True, "causal": True, "mlp_only_layers": [0]} | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}


def _stack(*kinds: str) -> dict[str, Any]:
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


def _three_axes(*sections: int) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}


SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SHARED_KV = _stack(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2}
GEMMA4 = {"global_head_dim": 2 * HEAD, "final_logit_softcapping": 30.0}
# What the rules cannot know, by `model_type`: defaults that leave out a kind of layer, or that build no model.
EXCEPTIONS: dict[str, dict[str, Any]] = {
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 2], "codebook_size": 64},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": _stack(SLIDING, FULL) | {"rope_parameters": {SLIDING: _three_axes(3, 3, 2), FULL: None}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": _stack(SLIDING, FULL, SLIDING) | {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_loops": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": SHARED_KV | {"intermediate_size": 2 * HIDDEN, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": GEMMA4 | SHARED_KV | {"use_double_wide_mlp": True},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "granitemoehybrid": _stack(LINEAR, FULL) | {"num_local_experts": 0},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD},
    "jamba": {"num_experts": 1, "num_experts_per_tok": 1},
    "lfm2": _stack("conv", FULL) | {"intermediate_size": 3 * HIDDEN},
    "lfm2_moe": _stack("conv", FULL) | {"num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 2 * HEADS},
    "ministral": _stack(SLIDING, FULL) | {"head_dim": HEAD},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "nemotron_h": {"layers_block_type": [LINEAR, "mlp", FULL, "mlp"]},
    "qwen2_5_vl_text": {"rope_parameters": _three_axes(2, 3, 3)},
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1]},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_embds": False},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": [LINEAR, "hybrid"] * 2, "num_hidden_layers": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_families() -> list[str]:
    """The `model_type` of each causal model, and of the image-text models that wrap one."""
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS})


def tiny_config(model_type: str) -> PreTrainedConfig:
    """The family at a width of 64, without dropout. Ids from 3 to 299 are ordinary tokens."""
    family = CONFIG_MAPPING[model_type]
    return _tiny(family(vision_config={}) if model_type in WRAPPERS else family())


def _tiny(full: PreTrainedConfig) -> PreTrainedConfig:
    declared = {field.name: field.default for field in dataclasses.fields(full)}
    fields: dict[str, Any] = {name: SIZES[name] for name in SIZES if type(declared.get(name)) is int and declared[name]}
    fields |= {name: value for name, value in SETTINGS.items() if name in declared}
    if "kv_lora_rank" in declared:  # latent attention has a key for every query head
        fields["num_key_value_heads"] = HEADS
    fields |= {name: 0.0 for name, value in declared.items() if _is_noise(name, value)}
    fields |= {name: _tiny(part) for name, part in vars(full).items() if isinstance(part, PreTrainedConfig)}
    fields |= _special_tokens(declared) | _layers(full, declared)
    return type(full)(**copy.deepcopy(fields | EXCEPTIONS.get(full.model_type, {})))


def _is_noise(name: str, value: object) -> bool:
    return type(value) is float and ("drop" in name or "jitter" in name)


def _special_tokens(declared: dict[str, Any]) -> dict[str, int]:
    names = [name for name, value in declared.items() if name.endswith(("_token_id", "_token_index")) and value]
    usual = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {name: usual.get(name, VOCABULARY - 1 - place) for place, name in enumerate(names)}


def _layers(full: PreTrainedConfig, declared: dict[str, Any]) -> dict[str, Any]:
    """The depth and the lists with an entry per layer, cut to one layer of each kind, and at least two."""
    depth = getattr(full, "num_hidden_layers", None)
    lists = {
        name: value
        for name, value in vars(full).items()
        if name in declared and isinstance(value, list) and len(value) == depth
        if value != list(range(len(value)))  # that one lists layers by their numbers
    }
    layers = list(zip(*lists.values(), strict=True))
    kept = [layers.index(kind) for kind in dict.fromkeys(layers)]
    kept = kept if len(kept) > 1 else [0, 0]
    depths = {name: len(kept) for name in DEPTHS if name in declared}
    return depths | {name: [value[layer] for layer in kept] for name, value in lists.items()}
