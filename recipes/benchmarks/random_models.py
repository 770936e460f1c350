"""Models with random weights and the shapes of real ones, for the benchmarks.

Weights have the spread that transformers gives them: a GPU's speed depends on the values that it multiplies.
"""

from collections.abc import Callable
from dataclasses import replace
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
from qtrain.formats.quip import RESIDUAL_SCALES, quip_weight, side
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.linear import QuantLinear
from qtrain.quantize.quip import draw_transform
from qtrain_kernels.gguf import IQ4_VALUES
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


def _act_order(dense: Tensor) -> Weight:
    form, tensors = round_to_nearest(dense, bits=4, group_size=128)
    order = torch.randperm(form.in_features, dtype=torch.int32, device="cuda")
    return Weight(replace(form, act_order=True), [*tensors, order])  # type: ignore[call-arg]


def _random_quip(dense: Tensor, bits: int) -> Weight:
    """The codebook's values have a root mean square of 1.1."""
    rows, columns = dense.shape
    drawn = [draw_transform(width, torch.default_generator, dense.device) for width in (columns, rows)]
    inputs, outputs = (side(signs, len(signs), factor) for signs, factor in drawn)
    main, more = (torch.randint(2**16, (rows, columns // 8), device="cuda").short() for _ in range(2))
    residual = {2: None, 3: more.byte(), 4: more}[bits]
    return quip_weight(inputs, Codes(main, residual, RESIDUAL_SCALES[bits], SPREAD / 1.1), outputs)


def _random_gguf(dense: Tensor, kind: str) -> Weight:
    """With steps of about the size that llama.cpp would choose."""
    (N, K), layout = dense.shape, BLOCK_TYPES[kind][0]
    largest = 2 ** (layout.low_bits + layout.high_bits) - 1
    # To the nearest level. Weights whose mean is off zero make a random model's gradient too unstable to check.
    even = [code - (layout.zero or largest / 2) for code in range(largest + 1)]
    levels = torch.tensor(IQ4_VALUES if layout.uses_table else even, dtype=torch.float32, device="cuda")
    span = (levels[-1] - levels[0]).item()
    targets = dense.T.float().contiguous() * (span / 5 / SPREAD)
    codes = torch.bucketize(targets, (levels[:-1] + levels[1:]) / 2, out_int32=True).byte()
    scales = torch.randint(12, 15, (K // layout.group_size, N), dtype=layout.scale_dtype, device="cuda")
    scales |= scales << layout.min_bits  # each min is its scale
    step = 5 * SPREAD / span / (13 if "scales" in layout.planes else 1)
    d = torch.full((K // layout.block_size, N), step, dtype=torch.float16, device="cuda")
    low, high = codes & 2**layout.low_bits - 1, codes >> layout.low_bits
    fields = {"low": low, "high": high, "d": d, "m": -largest / 2 * d, "scales": scales}
    return Weight(Gguf(N, K, kind), planes_of(layout, fields))


# AWQ and compressed-tensors' W4A16 load into the same format as gptq4, W8A16 into that of gptq8, and FP4 into nf4's.
BASES: dict[str, Callable[[Tensor], Weight]] = {
    **{f"gptq{bits}": partial(round_to_nearest, bits=bits, group_size=128) for bits in (4, 2, 3, 8)},
    "gptq4-g32": partial(round_to_nearest, bits=4, group_size=32),
    "gptq4-act-order": _act_order,
    "nf4": round_to_nf4,
    "fp8": round_to_fp8,
    "gguf": partial(_random_gguf, kind="Q4_K"),
    **{kind: partial(_random_gguf, kind=kind) for kind in BLOCK_TYPES},
    **{f"quip{bits}": partial(_random_quip, bits=bits) for bits in (2, 3, 4)},
}


def random_model(config: LlamaConfig, base: str) -> PreTrainedModel:
    """On the GPU. "gguf" is like Q4_K_M: the head and half the v and down projections are Q6_K, and the rest Q4_K."""
    model = build_skeleton(config, torch.bfloat16)
    for name, shape in linear_shapes(model).items():
        is_finer = name == "lm_head" or (name.endswith(("v_proj", "down_proj")) and int(name.split(".")[2]) % 2)
        if base == "gguf" or name != "lm_head":
            weight = BASES["Q6_K" if base == "gguf" and is_finer else base](normal(*shape))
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
