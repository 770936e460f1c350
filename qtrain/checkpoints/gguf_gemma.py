"""The config fields of Gemma 2, 3 and 4. Where a GGUF file says nothing, they are what llama.cpp assumes."""

from typing import Any

from qtrain.checkpoints.gguf_experts import expert_fields, has_experts
from qtrain.checkpoints.gguf_file import GgufFile
from qtrain.checkpoints.gguf_layout import ROPE_DIVISORS
from qtrain.checkpoints.gguf_rope import read_head_size
from qtrain.errors import QtrainError

SLIDING, FULL = "sliding_attention", "full_attention"
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # no file records the scale of its queries, so llama.cpp goes by depth


def gemma2_fields(file: GgufFile, family: str, common: dict[str, Any]) -> dict[str, Any]:
    return gemma3_fields(file, family, common) | {
        **_windows(file, family, common, window=4096, period=2),
        "model_type": "gemma2",
        "rope_parameters": common["rope_parameters"],
        "attn_logit_softcapping": file.get(f"{family}.attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": file.get(f"{family}.final_logit_softcapping", float, 30.0),
    }


def gemma3_fields(file: GgufFile, family: str, common: dict[str, Any]) -> dict[str, Any]:
    heads, is_27b = common["num_attention_heads"], common["num_hidden_layers"] == _LAYERS_OF_27B[family]
    return _windows(file, family, common) | {
        "model_type": "gemma3_text",
        "intermediate_size": file.get_size(f"{family}.feed_forward_length"),
        "num_key_value_heads": file.get_size(f"{family}.attention.head_count_kv", heads),
        "pad_token_id": file.get_optional("tokenizer.ggml.padding_token_id", int),
        "query_pre_attn_scalar": common["hidden_size"] // heads if is_27b else common["head_dim"],
        "final_logit_softcapping": file.get(f"{family}.final_logit_softcapping", float, 0.0) or None,
    }


def gemma4_fields(file: GgufFile, family: str, common: dict[str, Any]) -> dict[str, Any]:
    """Sizes by layer are taken from one layer of each kind. The tensors' shapes vouch for the others."""
    fields = _windows(file, family, common)
    kinds = fields["layer_types"]
    if SLIDING not in kinds or kinds[-1] != FULL:
        raise QtrainError(f"{family}.attention.sliding_window_pattern must have windows, but none in the last layer")
    file.tensor(ROPE_DIVISORS)  # or every channel would turn
    widths = _by_layer(file, f"{family}.feed_forward_length", len(kinds))
    kv_heads = _by_layer(file, f"{family}.attention.head_count_kv", len(kinds), common["num_attention_heads"])
    if has_experts(file, family):
        fields["enable_moe_block"] = True
        fields |= expert_fields(file, family, "num_experts", "top_k_experts", "moe_intermediate_size")
    return fields | {
        "model_type": "gemma4_text",
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": read_head_size(file, family, suffix="_swa"),
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads[kinds.index(SLIDING)],
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": _sharing_layers(file, f"{family}.attention.shared_kv_layers", kinds),
        "hidden_size_per_layer_input": file.get(f"{family}.embedding_length_per_layer_input", int),
        "pad_token_id": file.get_optional("tokenizer.ggml.padding_token_id", int),
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": file.get(f"{family}.final_logit_softcapping", float, 30.0) or None,
    }


def _windows(file: GgufFile, family: str, common: dict[str, Any], window: int = 0, period: int = 6) -> dict[str, Any]:
    """Windowed layers have a RoPE of their own, which is never scaled."""
    window = file.get(f"{family}.attention.sliding_window", int, window)
    key, count = f"{family}.attention.sliding_window_pattern", common["num_hidden_layers"]
    if file.is_list(key):
        slides = _one_each(file, key, count)
    else:
        period = file.get_size(key, period)
        slides = [(layer + 1) % period for layer in range(count)]
    local = {"rope_type": "default", "rope_theta": file.get(f"{family}.rope.freq_base_swa", float, 10000.0)}
    return {
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": [SLIDING if window and slide else FULL for slide in slides],
        "rope_parameters": {SLIDING: local, FULL: common["rope_parameters"]},
    }


def _sharing_layers(file: GgufFile, key: str, kinds: list[str]) -> int:
    """llama.cpp gives them the keys of the two layers before them; transformers, those of the last of their kind."""
    if (count := file.get(key, int, 0)) and (count < 0 or kinds[-count - 2 : -count] != [SLIDING, FULL]):
        raise QtrainError(f"{key} is {count}, but those layers must follow a windowed one and a full one")
    return count


def _by_layer(file: GgufFile, key: str, count: int, default: int | None = None) -> list[int]:
    if not file.is_list(key):
        return [file.get_size(key, default)] * count
    if min(sizes := _one_each(file, key, count)) < 1:
        raise QtrainError(f"{key} holds {min(sizes)}; the file is damaged")
    return sizes


def _one_each(file: GgufFile, key: str, count: int) -> list[int]:
    if len(values := file.get_list(key, int)) != count:
        raise QtrainError(f"{key} has {len(values)} entries for {count} layers")
    return values
