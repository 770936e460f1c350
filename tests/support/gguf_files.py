"""GGUF files as llama.cpp's converter writes them, made with the `gguf` package alone, and llama.cpp's programs."""

import copy
import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

from support.models import VOCABULARY, tiny_model
from support.tokenizer import CHATML, tiny_tokenizer

gguf = pytest.importorskip("gguf")

_MIXED = {"token_embd": "Q8_0", "attn_q": "Q4_0", "attn_k": "Q5_1", "attn_v": "F16", "ffn_up": "BF16"}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LOCAL = {_SLIDING: {"rope_type": "default", "rope_theta": 100.0}}
GEMMAS = {
    "gemma3": {
        "layer_types": [_SLIDING, _FULL],
        "sliding_window": 5,
        "query_pre_attn_scalar": 32,
        "rope_parameters": _LOCAL | {_FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}},
    },
    "gemma4": {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL] * 2,
        "sliding_window": 5,
        "global_head_dim": 64,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 3.0,
        "rope_parameters": _LOCAL
        | {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e3}},
    },
}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
MIXTURES = {  # options for `write_gguf`
    "qwen3moe": _EXPERTS | {"model_type": "qwen3_moe", "num_experts_per_tok": 2, "norm_topk_prob": True},
    "llama": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4": _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
}
_ROUTER_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def write_gguf(path, family="llama", kinds=_MIXED, kind="Q5_0", metadata=None, edit=None, parts=0, **options):
    """Returns the dense twin. `edit` may change the tensors, which are pairs of an array and a type, by name."""
    model_type = options.pop("model_type", f"{family}_text" if family in GEMMAS else family)
    dense = tiny_model(model_type, **copy.deepcopy(GEMMAS.get(family, {"use_sliding_window": False})) | options)
    config, tensors = dense.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, key, parameter in _named_tensors(dense, names):
        role = key.split(".")[-2]
        stored_type = gguf.GGMLQuantizationType[kinds.get(role, kind) if parameter.ndim > 1 else "F32"]
        shift = family == "gemma3" and name.endswith("norm.weight")
        stored = gguf.quantize(parameter.numpy() + shift, stored_type)
        parameter.copy_(torch.tensor(gguf.dequantize(stored, stored_type) - shift))
        if family == "llama" and role in ("attn_q", "attn_k"):
            half = config.head_dim // 2
            stored = stored[
                [row - row % (2 * half) + row % (2 * half) // 2 + half * (row % 2) for row in range(len(stored))]
            ]
        tensors[key] = stored, stored_type
    if family == "gemma4":
        tensors |= _gemma4_tensors(dense)
    if edit:
        edit(tensors)

    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "expert_count": getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None),
        "expert_used_count": options.get("num_experts_per_tok") or options.get("top_k_experts"),
        "expert_feed_forward_length": options.get("moe_intermediate_size"),
    } | {"gemma3": _gemma3_fields, "gemma4": _gemma4_fields}.get(family, _llama_fields)(dense)
    fields = {"general.architecture": family} | {f"{family}.{key}": value for key, value in sizes.items()}
    _write(path, fields | byte_pair_fields() | (metadata or {}), tensors, parts)
    return dense


def _named_tensors(model, names):
    """Views of the parameters, with the model's name and the file's. Only Gemma 4's gate and up stay one stack."""
    for name, parameter in model.named_parameters():
        block, _, own = name.removeprefix("model.layers.").partition(".")
        if own == "mlp.experts.gate_up_proj":
            for part, half in zip(("gate", "up"), parameter.detach().chunk(2, dim=1), strict=True):
                yield name, f"blk.{block}.ffn_{part}_exps.weight", half
        elif own in _ROUTER_SCALES:
            yield name, f"blk.{block}.{_ROUTER_SCALES[own]}", parameter.detach()
        else:
            key = names.get_name(name, try_suffixes=(".weight", ".bias"))
            yield name, f"{key}.weight" if key.endswith("_exps") else key, parameter.detach()


def _llama_fields(model):
    head_size, rope = model.model.layers[-1].self_attn.head_dim, model.config.rope_parameters
    return {
        "attention.head_count_kv": model.config.to_dict()["num_key_value_heads"],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.freq_base": float(rope.get(_FULL, rope)["rope_theta"]),
    }


def _gemma3_fields(model):
    config, rope = model.config, model.config.rope_parameters
    is_linear = rope[_FULL]["rope_type"] == "linear"
    return _llama_fields(model) | {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": config.layer_types.index(_FULL) + 1,
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.freq_base_swa": rope[_SLIDING]["rope_theta"],
        "rope.scaling.type": "linear" if is_linear else None,
        "rope.scaling.factor": rope[_FULL].get("factor"),
    }


def _gemma4_fields(model):
    config, layers = model.config, model.model.layers
    local, wide = layers[0].self_attn.head_dim, layers[-1].self_attn.head_dim
    return _gemma3_fields(model) | {
        "feed_forward_length": [layer.mlp.intermediate_size for layer in layers],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in config.per_layer_config],
        "attention.sliding_window_pattern": [kind == _SLIDING for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.key_length_swa": local,
        "attention.value_length_swa": local,
        "rope.dimension_count": wide,
        "rope.dimension_count_swa": local,
    }


def _gemma4_tensors(model):
    turns = model.model.rotary_emb.full_attention_inv_freq > 0
    values = {"rope_freqs.weight": torch.where(turns, 1, 1e30)}
    for index, layer in enumerate(model.model.layers):
        values[f"blk.{index}.layer_output_scale.weight"] = layer.layer_scalar.uniform_(0.5, 1.5)
    return {name: (value.numpy(), gguf.GGMLQuantizationType.F32) for name, value in values.items()}


def byte_pair_fields(more_merges=(), more_tokens=()):
    """`tiny_tokenizer`, padded to the model's vocabulary."""
    model = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]
    merges = [*model["merges"], *more_merges]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), *map("".join, more_merges), *more_tokens]
    spare = [f"[PAD{index}]" for index in range(len(tokens), VOCABULARY)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + spare,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 3) + [5] * len(spare),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHATML,
    }


def _write(path, fields, tensors, parts):
    writer = gguf.GGUFWriter(
        path, fields.pop("general.architecture"), split_max_tensors=parts and -(-len(tensors) // parts)
    )
    for key, value in fields.items():
        if value is not None:
            stored_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, stored_type)
    for name, (stored, stored_type) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stored_tensors(path):
    """Each one's type and bytes."""
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


def stored_fields(path):
    return {key: (field.contents(), field.types) for key, field in gguf.GGUFReader(path).fields.items()}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs llama.cpp's {program} on the PATH")


def run(program, *arguments):
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_cpp_logits(model, folder, *options):
    """The ids of a fixed prompt, and the logits that follow the last of them."""
    prompt = "Rotary positions tell the order of these letters, yes"
    run("llama-debug", "-m", model, "-p", prompt, "-t", 1, "--save-logits", "--logits-output-dir", folder, *options)
    stem = folder / f"llamacpp-{model.stem}"
    ids, logits = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
    return torch.from_numpy(ids).long()[None], torch.from_numpy(logits)
