import shutil
import struct
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qtrain
from qtrain.checkpoints.gguf_source import is_gguf
from qtrain.errors import QtrainError
from qtrain.layers.embedding import QuantEmbedding
from support.compare import relative_error
from support.gguf_files import gguf, llama_cpp_logits, needs, write_gguf
from support.models import assert_same_gradients, loss_and_gradients, random_ids, tiny_model, with_adapters
from support.shared import fixture_folder

TYPES = gguf.GGMLQuantizationType
LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def assert_same_logits(model, dense, length=11):
    ids = random_ids(length=length)
    assert relative_error(model(ids.to(model.device)).logits.detach(), dense(ids).logits.detach()) < 1e-5


def setting(name, array, stored_type=TYPES.F32):
    return lambda tensors: tensors.update({name: (array, stored_type)})


def test_llama_cpps_file_gives_its_weights_and_logits(device):
    source = fixture_folder("gguf-q4_k_m")
    expected = load_file(source / "expected.safetensors", device=str(device))
    model = qtrain.load(source, dtype="float32", device=device)
    for name in ("model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"):
        weight = model.get_submodule(name).dequantize()[:32]
        torch.testing.assert_close(weight, expected[f"weight::{name}"], atol=1e-6, rtol=0)
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)
    held = sum(parameter.nbytes for parameter in model.parameters())
    assert held < 1.05 * (source / "tiny-Q4_K_M.gguf").stat().st_size


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen2", {}), ("qwen3", {"tie_word_embeddings": True})],
)
def test_q_and_k_are_reordered_by_their_own_head_counts_and_for_llama_alone(tmp_path, device, family, options):
    """With 4 query heads and 2 key heads."""
    dense = write_gguf(tmp_path / "m.gguf", family, **options)
    model = qtrain.load(tmp_path / "m.gguf", dtype="float32", device=device)
    attention, expected = model.model.layers[1].self_attn, dense.model.layers[1].self_attn
    torch.testing.assert_close(attention.q_proj.dequantize().cpu(), expected.q_proj.weight)
    torch.testing.assert_close(attention.k_proj.dequantize().cpu(), expected.k_proj.weight)
    assert type(attention.v_proj) is torch.nn.Linear
    assert_same_logits(model, dense)


def test_a_tied_head_shares_the_packed_embedding_and_passes_gradients(tmp_path, device):
    dense = write_gguf(tmp_path / "m.gguf", tie_word_embeddings=True)
    model = qtrain.load(tmp_path / "m.gguf", dtype="float32", device=device)
    model.tie_weights()
    assert model.config.tie_word_embeddings and isinstance(model.model.embed_tokens, QuantEmbedding)
    model.tie_weights()
    assert set(model.lm_head.parameters()) < set(model.model.embed_tokens.parameters())
    model, dense = with_adapters(model, dense)
    ids = random_ids()
    actual = loss_and_gradients(qtrain.optimize(model), input_ids=ids)
    assert_same_gradients(actual, loss_and_gradients(dense, input_ids=ids))


def test_only_a_file_of_floats_can_be_rounded_as_it_loads(tmp_path):
    dense = write_gguf(tmp_path / "floats.gguf", kinds={}, kind="F16", tie_word_embeddings=True)
    assert_same_logits(model := qtrain.load(tmp_path / "floats.gguf", device="cpu"), dense)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    rounded = qtrain.load(tmp_path / "floats.gguf", quantize="int4", device="cpu")
    assert isinstance(rounded.model.layers[0].mlp.up_proj, qtrain.QuantLinear)
    write_gguf(tmp_path / "packed.gguf")
    with pytest.raises(QtrainError, match="quantized already"):
        qtrain.load(tmp_path / "packed.gguf", quantize="int4")


def rope_cases():
    """What transformers has, and what the converter makes of it: metadata, and divisors."""
    llama_3 = {"rope_type": "llama3", "factor": 32.0} | LLAMA_3
    other = llama_3 | {"original_max_position_embeddings": 64}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    return [
        pytest.param(llama_3, {}, "llama3", id="llama3"),
        pytest.param(other, {}, "longrope", id="other divisors"),
        pytest.param({"rope_type": "linear", "factor": 4.0}, {"type": "linear", "factor": 4.0}, "linear", id="linear"),
        pytest.param(yarn, {"type": "yarn", "factor": 4.0, "original_context_length": 4096}, "yarn", id="yarn"),
    ]


def write_with_rope(path, rope, scaling):
    options = {"rope_parameters": rope | {"rope_theta": 1e4}, "max_position_embeddings": 16384}
    divisors = tiny_model().model.rotary_emb.inv_freq / tiny_model(**options).model.rotary_emb.inv_freq
    edit = None if scaling else setting("rope_freqs.weight", divisors.numpy())
    metadata = {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    return write_gguf(path, kinds={}, kind="F32", metadata=metadata, edit=edit, **options)


@pytest.mark.parametrize(("rope", "scaling", "read_as"), rope_cases())
def test_rope_scaling_is_applied_and_survives_merging_and_saving(tmp_path, rope, scaling, read_as):
    dense = write_with_rope(tmp_path / "m.gguf", rope, scaling)
    model = qtrain.load(tmp_path / "m.gguf", device="cpu")
    assert model.config.rope_parameters["rope_type"] == read_as
    assert_same_logits(model, dense, length=70)
    qtrain.merge(model).save_pretrained(tmp_path / "merged")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), dense, length=70)


@needs("llama-debug")
@pytest.mark.parametrize(("rope", "scaling", "read_as"), rope_cases())
def test_rope_scaling_is_llama_cpps(tmp_path, rope, scaling, read_as):
    write_with_rope(tmp_path / "m.gguf", rope, scaling)
    ids, expected = llama_cpp_logits(tmp_path / "m.gguf", tmp_path)
    assert relative_error(qtrain.load(tmp_path / "m.gguf", device="cpu")(ids).logits[0, -1], expected) < 5e-3


def test_a_folder_stands_for_its_only_model_which_may_be_split(tmp_path):
    dense = write_gguf(tmp_path / "m.gguf", parts=3)
    for source in (tmp_path, tmp_path / "m-00002-of-00003.gguf"):
        assert is_gguf(source)
        assert_same_logits(qtrain.load(source, device="cpu"), dense)
    assert qtrain.load(tmp_path).name_or_path == str(tmp_path / "m-00001-of-00003.gguf")

    shutil.copy(tmp_path / "m-00001-of-00003.gguf", tmp_path / "renamed.gguf")
    with pytest.raises(QtrainError, match=r"holds m-00001-of-00003\.gguf, renamed\.gguf; choose one"):
        qtrain.load(tmp_path)
    with pytest.raises(QtrainError, match="one of 3 parts"):
        qtrain.load(tmp_path / "renamed.gguf")
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(QtrainError, match=r"part m-00003-of-00003\.gguf is missing"):
        qtrain.load(tmp_path / "m-00001-of-00003.gguf")
    with pytest.raises(QtrainError, match=r"absent\.gguf: there is no such file"):
        qtrain.load(tmp_path / "absent.gguf")
    dense.save_pretrained(tmp_path)
    assert not is_gguf(tmp_path)


def test_a_file_is_known_by_its_content_too(tmp_path):
    dense = write_gguf(tmp_path / "sha256-1f")
    assert_same_logits(qtrain.load(tmp_path / "sha256-1f", device="cpu"), dense)


def test_hub_ids(tmp_path, hub):
    (tmp_path / "Q5").mkdir()
    dense = write_gguf(tmp_path / "Q5" / "m.gguf", parts=2)
    hub.push("owner/repo", tmp_path)
    model = qtrain.load("owner/repo", device="cpu")
    assert model.name_or_path == "owner/repo/Q5/m-00001-of-00002.gguf"
    assert_same_logits(qtrain.load(model.name_or_path, device="cpu"), dense)
    with pytest.raises(QtrainError, match=r"no such file; the GGUF files there are Q5/m-00001-of-00002\.gguf"):
        qtrain.load("owner/repo/other.gguf")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "gemma3n"}, "architecture 'gemma3n' is not supported"),
        ({"general.type": "adapter"}, "a GGUF adapter, not a model"),
        ({"llama.expert_count": 8}, "metadata has no llama.expert_used_count"),
        ({"llama.attention.causal": False}, "causal language models only"),
        ({"llama.rope.dimension_count": 16}, "rope.dimension_count is 16"),
        ({"llama.rope.scaling.type": "longrope"}, "type is 'longrope'"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "attn_factor is set"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv is of type list"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.block_count": None}, "metadata has no llama.block_count"),
        ({"llama.block_count": 3}, "no tensor blk.2.attn_q.weight"),
        ({"llama.block_count": 1}, "no place for the tensor blk.1.attn_k.weight"),
        ({"tokenizer.ggml.eos_token_id": 300}, "eos_token_id is 300, but there are only 300 tokens"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused_by_name(tmp_path, metadata, message):
    write_gguf(tmp_path / "m.gguf", metadata=metadata)
    with pytest.raises(QtrainError, match=rf"m\.gguf: .*{message}"):
        qtrain.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("name", "array", "kind", "message"),
    [
        # As many numbers as it should have, but transposed.
        ("blk.0.ffn_down.weight", np.ones((96, 64), "f4"), "F32", r"shape \[96, 64\], but .* implies \[64, 96\]"),
        ("blk.1.ffn_up.weight", np.ones((96, 34), "u1"), "MXFP4", "has the type MXFP4, which is not supported"),
        ("output_norm.weight", np.ones(68, "u1"), "Q8_0", "has the type Q8_0"),
        ("blk.1.ffn_up.weight", np.full((96, 68), 255, "u1"), "Q8_0", "NaN or infinity"),
        ("rope_freqs.weight", np.ones(8, "f4"), "F32", "must hold 16 positive numbers"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, name, array, kind, message):
    write_gguf(tmp_path / "m.gguf", edit=setting(name, array, TYPES[kind]))
    with pytest.raises(QtrainError, match=f"{name}.*{message}"):
        qtrain.load(tmp_path / "m.gguf")


def retyped(content, type_id):
    """After a matrix's name come its rank, two dimensions and its type."""
    start = content.index(b"blk.0.attn_q.weight") + len("blk.0.attn_q.weight") + 4 + 16
    return content[:start] + struct.pack("<I", type_id) + content[start + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "incomplete: it ends before the tensor output.weight does"),
        (lambda content: content[:3000], "header of m.gguf is damaged or incomplete"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "not a GGUF file"),
        (lambda content: b"", "not a GGUF file"),
        (lambda content: b"GGUF\0\0\0\3" + content[8:], "big-endian"),
        (lambda content: retyped(content, 31), "blk.0.attn_q.weight has the type number 31"),
        (lambda content: retyped(content, TYPES.Q4_K), "blk.0.attn_q.weight has shape .* blocks of Q4_K cannot fill"),
        (lambda content: retyped(content, TYPES.Q8_0), "blk.0.attn_q.weight runs into blk.0.attn_k.weight"),
    ],
)
def test_a_damaged_file_says_where(tmp_path, damage, message):
    write_gguf(path := tmp_path / "m.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(QtrainError, match=message):
        qtrain.load(path)


def test_only_gguf_files_need_the_package(tmp_path, monkeypatch):
    write_gguf(tmp_path / "m.gguf").save_pretrained(tmp_path / "dense")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert qtrain.load(tmp_path / "dense").config.model_type == "llama"
    with pytest.raises(QtrainError, match="pip install gguf"):
        qtrain.load(tmp_path / "m.gguf")
