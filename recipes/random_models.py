"""Models with random weights and the shapes of real ones, for the benchmarks.

Weights have the spread that transformers gives them: a GPU's speed depends on the values that it multiplies.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedModel

from qtrain.checkpoints.skeleton import build_skeleton, linear_shapes
from qtrain.formats.base import Weight
from qtrain.formats.block_fp8 import round_to_fp8
from qtrain.formats.gguf import BLOCK_TYPES, Gguf, planes_of
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.formats.nf4 import round_to_nf4
from qtrain.formats.quip import quip_weight, side
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.linear import QuantLinear
from qtrain.quantize.quip import draw_transform
from qtrain_kernels.quip.codebook import Codes

VOCABULARY, SPREAD = 128256, 0.02
_LLAMA_3 = {"num_key_value_heads": 8, "vocab_size": VOCABULARY, "max_position_embeddings": 131072, "rope_theta": 5e5}
SHAPES = {
    "8b": _LLAMA_3
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": _LLAMA_3
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


def normal(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=SPREAD)


def _random_quip(dense: Tensor) -> Weight:
    """At 2 bits. The codebook's values have a root mean square of 1.1."""
    rows, columns = dense.shape
    drawn = [draw_transform(width, torch.default_generator, dense.device) for width in (columns, rows)]
    inputs, outputs = (side(signs, len(signs), factor) for signs, factor in drawn)
    codes = torch.randint(-(2**15), 2**15, (rows, columns // 8), dtype=torch.int16, device="cuda")
    return quip_weight(inputs, Codes(codes, scale=SPREAD / 1.1), outputs)


def _k_quant(dense: Tensor, kind: str) -> Weight:
    """Q4_K or Q6_K, with steps of about the size that llama.cpp would choose."""
    (N, K), layout = dense.shape, BLOCK_TYPES[kind][0]
    largest = 2 ** (layout.low_bits + layout.high_bits) - 1
    codes = (dense.T * (largest / 5 / SPREAD) + (layout.zero or largest / 2)).round_().clamp_(0, largest).byte()
    scales = torch.randint(36, 45, (K // layout.group_size, N), dtype=layout.scale_dtype, device="cuda")
    scales |= scales << layout.min_bits  # each min is its scale
    d = torch.full((K // layout.block_size, N), 5 * SPREAD / largest / 40, dtype=torch.float16, device="cuda")
    fields = {"low": codes & 15, "high": codes >> 4, "d": d, "m": -largest / 2 * d, "scales": scales}
    return Weight(Gguf(N, K, kind), planes_of(layout, fields))


# AWQ and compressed-tensors' W4A16 load into the same format as gptq4, and W8A16 into that of gptq8.
BASES: dict[str, Callable[[Tensor], Weight]] = {
    "gptq4": partial(round_to_nearest, bits=4, group_size=128),
    "gptq8": partial(round_to_nearest, bits=8, group_size=128),
    "quip2": _random_quip,
    "nf4": round_to_nf4,
    "fp8": round_to_fp8,
    "gguf": partial(_k_quant, kind="Q4_K"),
}


def random_model(config: LlamaConfig, base: str) -> PreTrainedModel:
    """On the GPU. "gguf" is like Q4_K_M: the head and half the v and down projections are Q6_K, and the rest Q4_K."""
    model = build_skeleton(config, torch.bfloat16)
    for name, shape in linear_shapes(model).items():
        is_finer = name == "lm_head" or (name.endswith(("v_proj", "down_proj")) and int(name.split(".")[2]) % 2)
        if base == "gguf" or name != "lm_head":
            weight = _k_quant(normal(*shape), "Q6_K") if base == "gguf" and is_finer else BASES[base](normal(*shape))
            model.set_submodule(name, QuantLinear(weight, None, torch.bfloat16))
    if base == "gguf":
        model.model.embed_tokens = QuantEmbedding(BASES[base](normal(VOCABULARY, config.hidden_size)), torch.bfloat16)
    return filled(model)


def filled(model: PreTrainedModel) -> PreTrainedModel:
    """Give whatever is still empty its dense values."""
    for module in model.modules():
        if (empty := module._parameters.get("weight")) is not None and empty.is_meta:
            module.weight = nn.Parameter(_dense_like(empty), requires_grad=False)
    return model.cuda().eval()


def write_random_checkpoint(folder: Path, config: LlamaConfig) -> None:
    placeholders = build_skeleton(config, torch.bfloat16).named_parameters()
    config.save_pretrained(folder)
    save_file({name: _dense_like(empty).cpu() for name, empty in placeholders}, folder / "model.safetensors")


def _dense_like(empty: Tensor) -> Tensor:
    return normal(*empty.shape) if empty.ndim == 2 else torch.ones_like(empty, dtype=torch.bfloat16, device="cuda")
