"""Models with random weights and the shapes of real ones, for the benchmarks."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedConfig, PreTrainedModel

from qtrain.checkpoints.skeleton import build_skeleton, linear_shapes
from qtrain.formats.stack import Stack
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.experts.packed import pack
from qtrain.layers.experts.routers import router_linears
from qtrain.layers.experts.stacks import is_experts, projection_names, projection_shape
from qtrain.layers.linear import QuantLinear
from random_weights import BASES, normal

VOCABULARY = 128256
_LLAMA_3 = {"num_key_value_heads": 8, "vocab_size": VOCABULARY, "max_position_embeddings": 131072, "rope_theta": 5e5}
SHAPES = {
    "8b": _LLAMA_3
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": _LLAMA_3
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


def random_model(config: PreTrainedConfig, base: str) -> PreTrainedModel:
    """On the GPU. "gguf" is like Q4_K_M: the head and half the v and down projections are Q6_K, and the rest Q4_K."""
    model = build_skeleton(config, torch.bfloat16)
    for experts in filter(is_experts, list(model.modules())):
        for name in projection_names(experts):
            pack(experts, name, [random_stack(*projection_shape(experts, name), base)], torch.bfloat16)
    routers = router_linears(model)
    for name, shape in linear_shapes(model).items():
        is_finer = name == "lm_head" or (name.endswith(("v_proj", "down_proj")) and int(name.split(".")[2]) % 2)
        if name not in routers and (base == "gguf" or name != "lm_head"):
            weight = BASES["Q6_K" if base == "gguf" and is_finer else base](normal(*shape))
            model.set_submodule(name, QuantLinear(weight, None, torch.bfloat16))
    if base == "gguf":
        model.model.embed_tokens = QuantEmbedding(BASES[base](normal(VOCABULARY, config.hidden_size)), torch.bfloat16)
    return filled(model)


def random_stack(experts: int, outputs: int, inputs: int, base: str) -> Stack:
    """Of a few different weights, which saves time and costs the kernels the same."""
    weights = [BASES[base](normal(outputs, inputs)) for _ in range(3)]
    return Stack.of([weights[index % 3] for index in range(experts)])


def filled(model: PreTrainedModel) -> PreTrainedModel:
    """Give whatever is still empty its dense values."""
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            if empty.is_meta:
                setattr(module, name, nn.Parameter(_dense_like(empty), requires_grad=False))
    model.tie_weights()
    return model.cuda().eval()


def write_random_checkpoint(folder: Path, config: LlamaConfig) -> None:
    placeholders = build_skeleton(config, torch.bfloat16).named_parameters()
    config.save_pretrained(folder)
    save_file({name: _dense_like(empty).cpu() for name, empty in placeholders}, folder / "model.safetensors")


def _dense_like(empty: Tensor) -> Tensor:
    return normal(*empty.shape) if empty.ndim > 1 else torch.ones_like(empty, dtype=torch.bfloat16, device="cuda")
