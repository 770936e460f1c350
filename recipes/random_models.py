"""Checkpoints with random weights and the shapes of real models, for the benchmarks.

Weights have the spread that transformers gives them: a GPU's speed depends on the values that it multiplies.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import LlamaConfig

from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.quantize.gptq import Gptq
from qtrain.quantize.quip import Quip, draw_transform
from qtrain_kernels.bit_packing import pack

VOCABULARY, SPREAD, GROUP_SIZE = 128256, 0.02, 128
_LLAMA_3 = {"num_key_value_heads": 8, "vocab_size": VOCABULARY, "max_position_embeddings": 131072, "rope_theta": 5e5}
SHAPES = {
    "8b": _LLAMA_3
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": _LLAMA_3
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
METHODS: dict[str, Gptq | Quip] = {
    "gptq4": Gptq(4, GROUP_SIZE, act_order=False, symmetric=False, damping=0.01),
    "quip2": Quip(2, damping=0.01),
}


def write_random_checkpoint(folder: Path, config: LlamaConfig, method: Gptq | Quip | None) -> None:
    """Dense, if there is no `method`."""
    tensors: dict[str, Tensor] = {}
    for name, placeholder in build_skeleton(config, torch.bfloat16).named_parameters():
        weight = torch.ones_like(placeholder, dtype=torch.bfloat16, device="cuda")
        stored = {"weight": weight.normal_(std=SPREAD) if weight.ndim == 2 else weight}
        if method and name.endswith("_proj.weight"):
            stored = _rounded(weight, method.bits) if isinstance(method, Gptq) else _random_codes(*weight.shape)
        tensors |= {name.removesuffix("weight") + key: tensor.contiguous().cpu() for key, tensor in stored.items()}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    if method:
        (folder / method.side_file).write_text(json.dumps(method.to_config([])))


def _rounded(weight: Tensor, bits: int) -> dict[str, Tensor]:
    words, scale_bytes, zeros = round_to_nearest(weight, bits, GROUP_SIZE).tensors
    return {"qweight": words, "scales": scale_bytes.view(torch.float16), "qzeros": pack(zeros.T, bits).T}


def _random_codes(rows: int, columns: int) -> dict[str, Tensor]:
    """At 2 bits. The codebook's values have a root mean square of 1.1."""
    (SU, had_left), (SV, had_right) = (draw_transform(width, torch.default_generator) for width in (columns, rows))
    codes = torch.randint(-(2**15), 2**15, (rows, columns // 8), dtype=torch.int16, device="cuda")
    stored = {"Qidxs": codes, "SU": SU, "SV": SV, "Wscale": torch.tensor(SPREAD / 1.1)}
    factors = {"had_left": had_left, "had_right": had_right}
    return stored | {name: factor for name, factor in factors.items() if factor is not None}
