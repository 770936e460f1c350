"""Checkpoints that claim absurd sizes or hold values that no model has."""

import json
import math
import struct

import pytest
import torch
from torch.overrides import TorchFunctionMode

import qtrain
from qtrain import QtrainError
from qtrain.kv import CodebookCache
from qtrain.settings import ModelSettings
from qtrain.training.tokenizer import load_tokenizer
from support import packed
from support.gguf_files import write_gguf
from support.gptq import edited_json, edited_tensors, write_gptq_folder
from support.models import random_ids, tiny_model
from support.tokenizer import tiny_tokenizer


class NothingLarge(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not torch.is_tensor(result) or result.is_meta or result.numel() < 2**20, function
        return result


def assert_refused(source, message):
    with NothingLarge(), pytest.raises(QtrainError, match=message) as caught:
        qtrain.load(source, device="cpu")
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 1000


def rope(**fields):
    return {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0} | fields}


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, but must be .* to 1,024"),
        ("qwen2", {"num_hidden_layers": 10**9, "layer_types": None}, "num_hidden_layers is 1000000000"),
        ("gpt2", {"n_layer": 10**9}, "n_layer is 1000000000"),
        ("llama", {"text_config": {"num_labels": 10**9}}, "num_labels is 1000000000"),
        ("llama", {"vocab_size": 10**9}, r"embed_tokens.weight the shape \[1000000000, 64\]"),
        ("llama", {"head_dim": 10**9}, "q_proj.weight the shape"),
        ("llama", {"hidden_size": 10**400}, "cannot build the model"),
        ("gpt2", {"n_positions": 10**9}, "wpe.weight the shape"),
        ("gpt2", {"model_type": "gptj", "n_positions": 10**8}, "tables such as .*embed_positions"),
        ("gpt2", {"n_head": -1}, "n_head is -1"),
        ("llama", {"rms_norm_eps": -1.0}, "rms_norm_eps is -1.0"),
        ("llama", rope(factor=math.nan), "factor is NaN"),
        ("llama", rope(rope_type="yarn", factor=math.inf), "factor is inf"),
        ("llama", rope(factor=0.0), "frequencies that are NaN or infinite"),
        ("llama", rope(partial_rotary_factor=0.5), "turn 16 channels, but a head has 32"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("llama", {"is_causal": False}, "causal language models only"),
        ("llama", {"model_type": []}, r"model_type \[\]"),
        ("llama", {"dtype": "x"}, "config.json: transformers refuses it"),
        ("llama", {"hidden_size": "two\nlines" * 999}, "hidden_size"),
        ("llama", {"notes": json.loads("[" * 40 + "]" * 40)}, "nested more than 32 deep"),
    ],
)
def test_a_config(tmp_path, family, fields, message):
    (tmp_path / "config.json").write_text(json.dumps(tiny_model(family).config.to_diff_dict() | fields))
    assert_refused(tmp_path, message)


def test_a_config_does_not_choose_what_a_call_returns(tmp_path):
    (dense := tiny_model()).save_pretrained(tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        config.update(return_dict=False, output_hidden_states="x", attn_implementation="eager")
    model, ids = qtrain.load(tmp_path, device="cpu"), random_ids()
    torch.testing.assert_close(model(ids).logits, dense(ids).logits)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("generation_config.json", {"eos_token_id": [2, "x"]}, "generation_config.json: eos_token_id is"),
        ("generation_config.json", {"eos_token_id": []}, "generation_config.json: eos_token_id is"),
        ("config.json", {"num_labels": 10**9}, "config.json: num_labels is"),
        ("tokenizer_config.json", {"model_max_length": []}, "cannot load its tokenizer"),
        ("tokenizer.json", {"version": True}, "cannot load its tokenizer: invalid type"),
        (
            "tokenizer.json",
            {
                "model": {
                    "vocab": {"a": 0, "aa": 1},
                    "merges": ["a a"],
                    "type": "BPE",
                    "continuing_subword_prefix": "##",
                }
            },
            "cannot load its tokenizer",
        ),
    ],
)
def test_the_files_beside_the_weights(tmp_path, file, fields, message):
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with edited_json(tmp_path / file) as content:
        content.update(fields)
    with pytest.raises(QtrainError, match=message):
        load_tokenizer(ModelSettings(model=str(tmp_path)))
        qtrain.load(tmp_path)


def test_a_whole_number_may_be_written_with_a_point_or_without(tmp_path):
    (dense := tiny_model()).save_pretrained(tmp_path)
    written = {"do_sample": True, "repetition_penalty": 2, "temperature": 3, "top_k": 5.0}
    (tmp_path / "generation_config.json").write_text(json.dumps(written))
    with edited_json(tmp_path / "config.json") as config:
        config["max_position_embeddings"] *= 1.0
    model, ids = qtrain.load(tmp_path, device="cpu"), random_ids(1)
    torch.manual_seed(0)
    expected = dense.generate(ids, max_new_tokens=8, do_sample=True, repetition_penalty=2.0, temperature=3.0, top_k=5)
    torch.manual_seed(0)
    assert torch.equal(model.generate(ids, max_new_tokens=8), expected)


def test_blocks_and_groups(tmp_path):
    packed.write_folder(tiny_model(), tmp_path, packed.FP8 | {"weight_block_size": [128, 2**63]}, packed.fp8_layer)
    assert_refused(tmp_path, "weight_block_size is .* the limit is 65,536")

    packed.write_folder(
        tiny_model(), tmp_path, packed.BITSANDBYTES, lambda s: packed.bitsandbytes_layer(s, block=2**40)
    )
    assert_refused(tmp_path, "blocksize is 1099511627776, and the limit is 32,768")

    write_gptq_folder(tiny_model(), tmp_path, dynamic={".*": {"group_size": "32"}})
    with edited_tensors(tmp_path) as tensors:
        del tensors["model.layers.0.mlp.up_proj.g_idx"]
    assert_refused(tmp_path, "group_size is '32'")

    write_gptq_folder(tiny_model(), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors.update({name: tensor.view(torch.uint32) for name, tensor in tensors.items() if "g_idx" in name})
    assert_refused(tmp_path, "g_idx is torch.uint32")

    dense, ids = tiny_model(), random_ids()
    packed.write_folder(dense, tmp_path, packed.AWQ | {"group_size": 10**30}, lambda s: packed.awq_layer(s, 128))
    torch.testing.assert_close(qtrain.load(tmp_path, device="cpu")(ids).logits, dense(ids).logits, atol=1e-4, rtol=0)


def safetensors_of(header):
    return struct.pack("<Q", len(encoded := json.dumps(header).encode())) + encoded + bytes(64)


@pytest.mark.parametrize(
    "content",
    [
        struct.pack("<Q", 2**60) + bytes(64),
        safetensors_of({"keys": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
        safetensors_of({"keys": {"dtype": "F32", "shape": [2**62, 2**62], "data_offsets": [0, 64]}}),
    ],
    ids=["header", "tensor", "overflow"],
)
def test_a_safetensors_header(tmp_path, content):
    (model := tiny_model()).config.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(content)
    assert_refused(tmp_path, "model.safetensors is damaged")
    with pytest.raises(QtrainError, match="damaged"):
        CodebookCache.load(tmp_path / "model.safetensors", model)


def test_a_pickle_that_claims_more_values_than_it_holds(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    torch.save({"lm_head.weight": torch.zeros(1).expand(2**20, 2**20)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(QtrainError, match=r"lm_head\.weight has shape .* does not hold that many values"):
        qtrain.load(tmp_path)


@pytest.mark.parametrize(
    ("after", "skip", "claim", "message"),
    [
        (b"GGUF", 4, struct.pack("<Q", 2**40), "claims 1,099,511,627,776 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), "claims 1,099,511,627,776 keys"),
        (b"general.architecture", 4, struct.pack("<Q", 2**40), "bytes in a string"),
        (b"ggml.token_type", 8, struct.pack("<Q", 2**30), "items in its arrays"),
        (b"ggml.token_type", 4, struct.pack("<I", 9), "an array of arrays"),
        (b"output.weight", 4, struct.pack("<QQ", 2**62, 2**62), "ends before the tensor"),
        (b"llama.block_count", 4, struct.pack("<I", 10**9), "block_count is 1000000000"),
        (b"llama.feed_forward_length", 4, struct.pack("<I", 10**9), "gate_proj.weight the shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gguf_header(tmp_path, after, skip, claim, message):
    write_gguf(path := tmp_path / "m.gguf")
    content = path.read_bytes()
    start = content.index(after) + len(after) + skip
    path.write_bytes(content[:start] + claim + content[start + len(claim) :])
    assert_refused(path, message)


def test_a_gguf_list_of_the_wrong_type(tmp_path):
    write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.ggml.merges": [1]})
    with pytest.raises(QtrainError, match="merges is a list of int, not of str"):
        load_tokenizer(ModelSettings(model=str(tmp_path / "m.gguf")))
