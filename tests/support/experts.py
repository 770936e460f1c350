"""Tiny mixtures of experts, packed, and their dense twins."""

import copy

import torch

from qtrain.checkpoints.rounding import ROUNDINGS
from qtrain.formats.stack import Stack
from qtrain.layers.experts.packed import dequantized, pack
from qtrain.layers.experts.stacks import is_experts, projection_names
from support.models import tiny_model, with_adapters

ATTENTION = ["q_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]

_WIDTH = {"moe_intermediate_size": 32}
_DEEPSEEK = _WIDTH | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_MLA = {"q_lora_rank": None, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
FAMILIES = {
    "qwen3_moe": _WIDTH | {"num_experts": 5, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 6, "swiglu_limit": 1.0},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "deepseek_v3": _DEEPSEEK | _MLA | {"num_key_value_heads": 4, "head_dim": 16},
    "glm4_moe": _DEEPSEEK,
    "qwen3_5_moe_text": _WIDTH
    | {"num_experts": 4, "shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "gemma4_text": _WIDTH
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    | {"global_head_dim": 32, "sliding_window": 6},
}


def tiny_mixture(family="qwen3_moe", **options):
    """Stock, with transformers' plainest experts."""
    model = tiny_model(family, **{"num_experts_per_tok": 2} | FAMILIES[family] | options)
    model.config._experts_implementation = "eager"
    for name, weight in model.named_parameters():
        if name.endswith(("proj_bias", "gate.weight", "router.weight")):  # some start at zero
            weight.data = 0.2 * torch.randn_like(weight)
    return model


def packed_twin(dense, rounding=ROUNDINGS["int4"], apart=False):
    """A copy with packed experts, whose values `dense` then has. `apart` packs gate and up each on its own."""
    model = copy.deepcopy(dense).requires_grad_(False)
    for name, experts in list(model.named_modules()):
        for projection in projection_names(experts) if is_experts(experts) else ():
            weight = getattr(experts, projection).detach()
            parts = (weight.mT if experts.is_transposed else weight).chunk(1 + (apart and "gate" in projection), dim=1)
            pack(experts, projection, [Stack.of(list(map(rounding, part))) for part in parts], weight.dtype)
            dense.get_parameter(f"{name}.{projection}").data = dequantized(experts, projection, weight.dtype)
    return model


def adapted_twins(family="qwen3_moe", device="cpu", dtype=torch.float32, sizes=None, apart=False, **lora):
    dense = tiny_mixture(family, **sizes or {})
    model = packed_twin(dense, apart=apart).to(device, dtype)
    return with_adapters(model, dense, **{"target_modules": ATTENTION, "target_parameters": EXPERTS} | lora)
