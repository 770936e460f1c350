"""A checkpoint with one mutation gives a short QtrainError, or a model that runs: the clean one, if nothing that
matters was changed. Each kind of checkpoint gets a seeded sample of all its mutations."""

import json
import math
import random
import re
import struct
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import qtrain
from qtrain import QtrainError
from qtrain.kv import CodebookCache
from qtrain.settings import ModelSettings
from qtrain.training.tokenizer import load_tokenizer
from support import packed
from support.gguf_files import gguf, write_gguf
from support.gptq import edited_json, edited_tensors, write_gptq_folder
from support.kv import write_codebooks
from support.models import VOCABULARY, tiny_model
from support.quip import write_official_folder, write_quip_folder
from support.tokenizer import tiny_tokenizer

MISSING = ...
NUMBERS = [0, 1, -1, 3, 0.5, -2.5, 10**9, 2**63 - 1, 1e38, math.inf, math.nan]
VALUES = [MISSING, None, True, False, "", "x", "two\nmore\nlines" * 99, [], [1], ["x"], {}, {"x": 1}, 10**400, *NUMBERS]
IDS, TEXT = torch.arange(3, 12)[None], "Say yes, 12 times"

# Settings that transformers follows although its own files leave them out, and those of quantizers' other releases.
ABSENT_FIELDS = {
    "config.json": "attn_implementation _attn_implementation _attn_implementation_internal auto_map num_labels "
    "return_dict output_attentions output_hidden_states is_causal is_encoder_decoder rope_scaling rope_theta "
    "partial_rotary_factor sliding_window layer_types torch_dtype text_config _name_or_path num_experts",
    "quantize_config.json": "sym desc_act dynamic format checkpoint_format pack_dtype model_file_base_name",
    "generation_config.json": "pad_token_id do_sample temperature top_k top_p repetition_penalty max_length num_beams",
    "tokenizer_config.json": "auto_map added_tokens_decoder chat_template extra_special_tokens padding_side",
}
# Another value here describes another model, or another reading of the same bytes.
MATTERS = re.compile(
    r"rope|rotary|eps|window|layer_types|is_causal|scale_attn|n_head|softcap|scalar|resid_scale|group_size|block_size"
    r"|hidden_act|activation_function|add_cross_attention|bidirectional|parallel_residual|bytes"
)


def small(family="llama", **options):
    return tiny_model(family, **{"num_hidden_layers": 1} | options)


def _with_tokenizer(folder):
    small().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def _pickled(folder, is_zip):
    small().save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    (folder / "model.safetensors").unlink()


def _gptq(folder):
    """As early AutoGPTQ wrote it: with a side file, and without g_idx."""
    write_gptq_folder(small(), folder)
    with edited_json(folder / "config.json") as config, edited_tensors(folder) as tensors:
        (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
        del tensors["model.layers.0.mlp.up_proj.g_idx"]


def _packed(settings, layer):
    return lambda folder: packed.write_folder(small(), folder, settings, layer)


def _sentencepiece(folder):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "y", "▁y"]
    tokens += [f"[PAD{index}]" for index in range(len(tokens), VOCABULARY)]
    fields = {"model": "llama", "tokens": tokens, "scores": [0.0] * VOCABULARY, "merges": None, "unknown_token_id": 0}
    scaling = {"type": "yarn", "factor": 2.0, "original_context_length": 256, "yarn_beta_fast": 32.0}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    metadata |= {f"qwen2.rope.scaling.{key}": value for key, value in scaling.items()}
    write_gguf(folder / "m.gguf", "qwen2", metadata=metadata, num_hidden_layers=1)


def _codebooks(folder):
    (model := small()).save_pretrained(folder)
    write_codebooks(folder / "kv.safetensors", model)


LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
USUAL = ["config.json", "model.safetensors"]
# How each is written, and the files to mutate.
KINDS = {
    "llama": (lambda folder: small(rope_parameters=dict(LLAMA_3)).save_pretrained(folder), USUAL),
    **{
        family: (lambda folder, family=family: small(family).save_pretrained(folder), ["config.json"])
        for family in ("mistral", "gemma2", "gpt2", "gpt_neox")
    },
    "shards": (
        lambda folder: small("qwen2", max_window_layers=0).save_pretrained(folder, max_shard_size="100KB"),
        ["config.json", "model.safetensors.index.json"],
    ),
    "tokenizer": (_with_tokenizer, ["generation_config.json", "tokenizer_config.json", "tokenizer.json"]),
    "pickle": (partial(_pickled, is_zip=True), ["pytorch_model.bin"]),
    "old pickle": (partial(_pickled, is_zip=False), ["pytorch_model.bin"]),
    "gptq": (_gptq, ["quantize_config.json", "model.safetensors"]),
    "awq": (_packed(packed.AWQ, packed.awq_layer), USUAL),
    "compressed-tensors": (_packed(packed.compressed_tensors(), packed.compressed_layer), USUAL),
    "nvfp4": (_packed(packed.compressed_tensors(packed.NVFP4), packed.fp4_layer), USUAL),
    "channel fp8": (_packed(packed.compressed_tensors(packed.CHANNEL_FP8), packed.compressed_bytes_layer), USUAL),
    "auto-round": (_packed(packed.AUTO_ROUND, packed.auto_round_layer), USUAL),
    "bitsandbytes": (_packed(packed.BITSANDBYTES, packed.bitsandbytes_layer), USUAL),
    "fp8": (_packed(packed.FP8, packed.fp8_layer), USUAL),
    "quip": (lambda folder: write_quip_folder(small(intermediate_size=192), folder, bits=3), USUAL),
    "official quip": (lambda folder: write_official_folder(small(intermediate_size=192), folder), USUAL),
    "gguf": (lambda folder: write_gguf(folder / "m.gguf", num_hidden_layers=1), ["m.gguf"]),
    "sentencepiece gguf": (_sentencepiece, ["m.gguf"]),
    "codebooks": (_codebooks, ["kv.safetensors"]),
}


def paths_in(content, path=()):
    """Of a long list or table, only the ends."""
    keys = list(content) if isinstance(content, dict) else range(len(content)) if isinstance(content, list) else []
    for key in keys if len(keys) < 60 else (keys[0], keys[-1]):
        yield (*path, key)
        yield from paths_in(content[key], (*path, key))


def with_field(data, path, value):
    parent = content = json.loads(data)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    if value is MISSING:
        del parent[path[-1]]
    return json.dumps(content).encode()


def header_end(safetensors):
    return 8 + int.from_bytes(safetensors[:8], "little")


def with_header_field(data, path, value):
    header = with_field(data[8 : header_end(data)], path, value)
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header + data[header_end(data) :]


def with_bytes(data, start, new):
    return data[:start] + new + data[start + len(new) :]


def gguf_value(value):
    """Its type's number and its bytes."""
    if isinstance(value, list):
        parts = [gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", parts[0][0] if parts else 8, len(parts)) + b"".join(data for _, data in parts)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    number, layout = {bool: (7, "?"), int: (11, "<q"), float: (6, "<f")}[type(value)]
    return number, struct.pack(layout, value)


def end_of(field):
    return field.offset + sum(part.nbytes for part in field.parts)


def with_gguf_field(data, reader, field, value):
    header = data[: field.offset]
    if value is MISSING:
        header = with_bytes(header, 16, struct.pack("<Q", reader.fields["GGUF.kv_count"].contents() - 1))
    else:
        number, encoded = gguf_value(value)
        header += gguf_value(field.name)[1] + struct.pack("<I", number) + encoded
    header += data[end_of(field) : end_of(reader.tensors[-1].field)]
    return header + bytes(-len(header) % 32) + data[reader.data_offset :]


def gguf_mutations(path, data):
    reader = gguf.GGUFReader(path)
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        start = field.offset
        for part in field.parts[:6]:  # every count, length, type, dimension and offset
            for number in (0, 1, 9, 2**16, 2 ** (8 * part.itemsize) - 1) if part.itemsize > 1 else ():
                yield (
                    (field.name, "bytes", start, number),
                    partial(with_bytes, data, start, number.to_bytes(part.itemsize, "little")),
                )
            start += part.nbytes
        if field.name in reader.fields and not field.name.startswith("GGUF."):
            values = [MISSING, True, "", "x", [], [1], ["x"], [[1]], *NUMBERS]
            if isinstance(old := field.contents(), list):
                values += [old[:-1], *([item] * len(old) for item in (old[0], "", "x", -1, math.nan))]
            for value in values:
                yield (field.name, str(value)[:20]), partial(with_gguf_field, data, reader, field, value)


def mutations(path):
    """Each one's description, and a function that returns the file's new content."""
    data = path.read_bytes()
    for length in (0, 1, 7, 9, 30, 100, 1000, len(data) // 2, len(data) - 2):
        yield ("cut at", length), lambda length=length: data[:length]
    for content in (b"null", b"[]", b"{}", b"\xff" * 64, b"[" * 100_000, b'{"x":' * 600 + b"1" + b"}" * 600):
        yield ("replaced by", content[:8]), lambda content=content: content

    if path.suffix == ".json":
        fields = [*paths_in(json.loads(data)), *((name,) for name in ABSENT_FIELDS.get(path.name, "").split())]
        if quantization := [field for field in fields if field[0] in ("quantization_config", "quip_params")]:
            fields = [*quantization, ("_name_or_path",)]  # the dense kinds cover the rest
        for field in fields:
            for value in VALUES:
                yield (*field, repr(value)[:20]), partial(with_field, data, field, value)
        return
    if path.suffix == ".safetensors":
        header = json.loads(data[8 : header_end(data)])
        for name in [name for name in header if not re.search(r"\b([kvo]|qkv|gate|down)_proj|layernorm", name)]:
            for field in [(name,), *paths_in(header[name], (name,))]:
                for value in (MISSING, None, "x", "7", "9" * 30, [], -1, 0, 2**40, 2**64 - 1):
                    yield (*field, repr(value)), partial(with_header_field, data, field, value)
            # The library finds nothing wrong with these.
            shape = header[name].get("shape", [])
            for value in ([math.prod(shape)], shape[::-1], [1, *shape], [*shape, 1]):
                yield (name, "shape", str(value)), partial(with_header_field, data, (name, "shape"), value)
            for value in ("F32", "I32", "U32", "F16", "I16", "U16", "U8", "I8", "BOOL", "F8_E5M2", "F64", "C64", "U64"):
                yield (name, "bytes", value), partial(with_header_field, data, (name, "dtype"), value)
        for length in (0, 10**8, 2**40, 2**64 - 1):
            yield ("header of", length), partial(with_bytes, data, 0, struct.pack("<Q", length))
    if path.suffix == ".gguf":
        yield from gguf_mutations(path, data)
    generator = random.Random(0)
    for _ in range(300 if path.suffix == ".bin" else 100):
        start, new = generator.randrange(1200), generator.randbytes(generator.choice([1, 1, 4]))
        yield ("bytes", start, new), partial(with_bytes, data, start, new)


@contextmanager
def replaced(path, content):
    """Under a new inode, since the old one may be mapped."""
    kept = path.rename(path.parent.with_name("kept"))
    path.write_bytes(content)
    try:
        yield
    finally:
        kept.replace(path)


@torch.no_grad()
def logits_after_using(path):
    if path.name.startswith("tokenizer") or path.suffix == ".gguf":
        tokenizer = load_tokenizer(ModelSettings(model=str(path.parent)))
        assert isinstance(tokenizer.decode(tokenizer(TEXT)["input_ids"]), str)
    model = qtrain.load(path.parent, device="cpu")
    if path.name == "generation_config.json":
        assert model.generate(IDS, max_new_tokens=2).shape[1] > IDS.shape[1]
    if path.name == "kv.safetensors":
        CodebookCache.load(path, model)
    return model(IDS).logits


def check(path, description, content, clean):
    """Return the error, if there is one."""
    with replaced(path, content):
        try:
            logits = logits_after_using(path)
        except QtrainError as error:
            assert len(str(error).splitlines()) <= 2 and len(str(error)) < 1000, description
            return error
    if "bytes" not in description:  # which may be read as any weights
        assert logits.isfinite().all(), description
    if not MATTERS.search(str(description)):
        assert torch.allclose(logits, clean, atol=1e-5, rtol=0), description
    return None


def write(kind, parent):
    (folder := parent / "model").mkdir()
    KINDS[kind][0](folder)
    return [folder / name for name in KINDS[kind][1]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_of_mutations(kind, tmp_path):
    for path in write(kind, tmp_path):
        clean, sample = logits_after_using(path), random.Random(kind).sample(list(mutations(path)), 15)
        assert any([check(path, description, mutated(), clean) for description, mutated in sample])  # noqa: C419
