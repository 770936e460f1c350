"""GGUF files as llama.cpp's converter writes them, made with the `gguf` package alone, and llama.cpp's programs."""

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


def write_gguf(path, family="llama", kinds=_MIXED, kind="Q5_0", metadata=None, edit=None, parts=0, **options):
    """Returns the dense twin. `edit` may change the tensors, which are pairs of an array and a type, by name."""
    dense = tiny_model(family, **{"use_sliding_window": False} | options)
    config, tensors = dense.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, parameter in dense.named_parameters():
        key = names.get_name(name, try_suffixes=(".weight", ".bias"))
        role = key.split(".")[-2]
        stored_type = gguf.GGMLQuantizationType[kinds.get(role, kind) if parameter.ndim == 2 else "F32"]
        stored = gguf.quantize(parameter.detach().numpy(), stored_type)
        parameter.data = torch.tensor(gguf.dequantize(stored, stored_type))
        if family == "llama" and role in ("attn_q", "attn_k"):
            half = config.head_dim // 2
            stored = stored[
                [row - row % (2 * half) + row % (2 * half) // 2 + half * (row % 2) for row in range(len(stored))]
            ]
        tensors[key] = stored, stored_type
    if edit:
        edit(tensors)

    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    fields = {"general.architecture": family} | {f"{family}.{key}": value for key, value in sizes.items()}
    _write(path, fields | byte_pair_fields() | (metadata or {}), tensors, parts)
    return dense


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
