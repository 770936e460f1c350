"""GGUF files from bases of other kinds."""

import copy

import peft
import pytest
import torch

import qtrain
from qtrain.errors import QtrainError
from qtrain.export.gguf_lora import write_gguf_lora
from qtrain.export.gguf_model import write_gguf_model
from support.compare import relative_error
from support.gguf_files import GEMMAS, MIXTURES, llama_cpp_logits, needs, stored_fields, stored_tensors
from support.models import random_ids, tiny_model, twins, with_adapters
from support.tokenizer import tiny_tokenizer
from support.wrappers import DECODERS, tiny_family

pytestmark = pytest.mark.usefixtures("stock_qwen3_5_on_the_cpu", "stock_qwen3_5_moe_on_the_cpu")


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0} | settings}


_LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
_LONG = {"short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5], "long_factor": [4.0] * 6, "partial_rotary_factor": 0.75}
_PHI = {"head_dim": 16, "max_position_embeddings": 8192, "original_max_position_embeddings": 4096}
_QWEN_3_5 = DECODERS["qwen3_5_text"] | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_EAGER = {"attn_implementation": "eager"}  # with SDPA, transformers 5.17 drops the soft cap
_SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_UNIFIED = {name: value for name, value in GEMMAS["gemma4"].items() if "per_layer_input" not in name}
MODELS = {
    "llama 3": ("llama", rope("llama3", **_LLAMA_3)),
    "tied": ("llama", {"tie_word_embeddings": True} | rope("linear", factor=2.0)),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "head_dim": 16} | rope("yarn", **_YARN)),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", _SHARED | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _QWEN_3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_3_5 | _SHARED | {"shared_expert_intermediate_size": 64}),
    "phi3": ("phi3", _PHI | rope("longrope", **_LONG)),
    "gemma2": ("gemma2", DECODERS["gemma2"] | {"query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0} | _EAGER),
    "gemma3": ("gemma3_text", GEMMAS["gemma3"]),
    "gemma4": ("gemma4_text", GEMMAS["gemma4"]),
    "gemma4_unified": ("gemma4_unified_text", _UNIFIED),
    "gemma4_moe": ("gemma4_text", GEMMAS["gemma4"] | MIXTURES["gemma4"]),
}


def build(name, **changes):
    family, options = MODELS[name]
    return tiny_model(family, **copy.deepcopy(options) | changes)


def adapt(model, targets="all-linear"):
    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def export(model, folder, kind=None, source=None, text=None):
    write_gguf_model(model, str(source or folder), path := folder / f"{kind}.gguf", kind, text, tiny_tokenizer())
    return path


@torch.no_grad()
def error(path, model):
    ids = random_ids()
    return relative_error(qtrain.load(path, dtype="float32", device="cpu")(ids).logits, model(input_ids=ids).logits)


@torch.no_grad()
def error_in_llama_cpp(path, model, *options):
    ids, logits = llama_cpp_logits(path, path.parent, "-ctk", "f32", "-ctv", "f32", "-fa", "off", *options)
    return relative_error(logits, model(input_ids=ids).logits[0, -1])


@pytest.mark.parametrize("name", MODELS)
def test_the_file_is_the_adapted_model(name, tmp_path):
    model = adapt(build(name), ["down_proj", "o_proj"])
    assert error(path := export(model, tmp_path, "F32"), model) < 1e-4
    assert ("output.weight" not in stored_tensors(path)) == model.config.tie_word_embeddings


@needs("llama-debug")
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_its_logits(name, tmp_path):
    model = adapt(build(name), ["down_proj", "o_proj"])
    assert error_in_llama_cpp(export(model, tmp_path, "F32"), model, "-c", 256) < 2e-3


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_of_a_multimodal_model_it_holds_the_text_model(family, tmp_path):
    model = adapt(tiny_family(family), r".*language_model.*\.up_proj")
    assert error(export(model, tmp_path, "F32"), model) < 1e-4


def test_a_quantized_base_becomes_q8_0(tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    path = export(model.eval(), tmp_path)
    assert {kind for kind, _ in stored_tensors(path).values()} == {"Q8_0", "F32"}
    assert error(path, dense.eval()) < 0.03


def test_a_qwen3_5_file_can_be_tuned_and_merged_again(tmp_path):
    source = export(build("qwen3_5"), tmp_path)
    model = adapt(qtrain.load(source, dtype="float32", device="cpu"))
    assert error(export(model, tmp_path, "F32", source), model) < 1e-4


@needs("llama-debug")
def test_llama_cpp_applies_an_adapter_to_reordered_value_heads(tmp_path):
    source = export(base := build("qwen3_5"), tmp_path, "F32")
    write_gguf_lora(model := adapt(base), lora := tmp_path / "lora.gguf")
    assert error_in_llama_cpp(source, model, "--lora", lora) < 2e-3


@needs("llama-quantize")
def test_llama_cpp_rounds_it_to_a_k_type(tmp_path):
    model = build("qwen3", hidden_size=256, intermediate_size=256, head_dim=64, initializer_range=0.02)
    path = export(model, tmp_path, "Q6_K")
    assert stored_tensors(path)["blk.0.ffn_up.weight"][0] == "Q6_K" and error(path, model) < 0.06


def test_the_context_ends_at_a_window_that_llama_cpp_would_ignore(tmp_path):
    path = export(build("mistral", sliding_window=40), tmp_path)
    assert stored_fields(path)["llama.context_length"][0] == 40


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"hidden_act": "gelu"}, "cannot hold this model's hidden_act"),
        ("qwen2", {"use_sliding_window": True}, "layer_types"),
        ("qwen2", {"head_dim": 32}, "heads to add up to its width"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma3", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar"),
        ("qwen3", rope("yarn", factor=4.0, attention_factor=2.0), "rope_parameters"),
        ("qwen3", rope("dynamic", factor=4.0), "no RoPE of the type dynamic"),
        ("gemma2", {"tie_word_embeddings": False}, "llama.cpp ties Gemma 2's"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(name, changes, message, tmp_path):
    with pytest.raises(QtrainError, match=message):
        export(build(name, **changes), tmp_path)
    assert not list(tmp_path.iterdir())
