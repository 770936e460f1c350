import pytest
import torch
from transformers import AutoModelForCausalLM

import qtrain
from qtrain.checkpoints.gguf import GgufCheckpoint
from qtrain.errors import QtrainError
from qtrain.layers.embedding import QuantEmbedding
from support.compare import relative_error
from support.gguf_files import GEMMAS, llama_cpp_logits, needs, write_gguf
from support.models import assert_same_gradients, loss_and_gradients, random_ids, with_adapters

SLIDING, FULL = "sliding_attention", "full_attention"
FLOATS = {"kinds": {}, "kind": "F32"}
LIKE_31B = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
SHAPES = [
    pytest.param("gemma3", {}, id="gemma3"),
    pytest.param("gemma3", {"final_logit_softcapping": 2.0, "tie_word_embeddings": False}, id="gemma3, capped, untied"),
    pytest.param("gemma4", {}, id="gemma4 E2B"),
    pytest.param("gemma4", LIKE_31B, id="gemma4 31B"),
]

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")


@torch.no_grad()
def logit_error(model, dense):
    ids = random_ids()
    return relative_error(model(ids.to(model.device)).logits, dense(ids).logits)


@pytest.mark.parametrize(("family", "options"), SHAPES)
def test_the_file_gives_the_stock_models_logits_and_so_does_its_saved_merge(tmp_path, device, family, options):
    dense = write_gguf(tmp_path / "m.gguf", family, **options)
    model = qtrain.load(tmp_path / "m.gguf", dtype="float32", device=device)
    assert all(type(part) is QuantEmbedding for part in model.modules() if isinstance(part, torch.nn.Embedding))
    assert model.config.tie_word_embeddings == dense.config.tie_word_embeddings
    assert logit_error(model, dense) < 1e-5
    qtrain.merge(model).save_pretrained(tmp_path / "merged")
    assert logit_error(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), dense) < 1e-5


@pytest.mark.sampled
@pytest.mark.parametrize("family", GEMMAS)
@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["embed_tokens", "embed_tokens_per_layer", "k_proj", "down_proj"]},
        {"target_modules": "all-linear", "trainable_token_indices": list(range(3, 100))},
    ],
    ids=["adapted", "trained rows"],
)
def test_a_packed_embeddings_scale_reaches_its_gradients_and_its_merge(tmp_path, device, family, lora):
    dense = write_gguf(tmp_path / "m.gguf", family)
    model, dense = with_adapters(qtrain.load(tmp_path / "m.gguf", dtype="float32", device=device), dense, **lora)
    ids = random_ids()
    actual = loss_and_gradients(qtrain.optimize(model), input_ids=ids)
    assert_same_gradients(actual, loss_and_gradients(dense, input_ids=ids))
    assert logit_error(qtrain.merge(model), dense) < 2e-5


def test_the_scale_is_rounded_as_the_stock_models_is(tmp_path):
    dense = write_gguf(tmp_path / "m.gguf", "gemma3", hidden_size=96).bfloat16()
    model, ids = qtrain.load(tmp_path / "m.gguf", dtype="bfloat16", device="cpu"), random_ids()
    assert torch.equal(model.model.embed_tokens(ids), dense.model.embed_tokens(ids))


def deep(layers):
    """The file names no period, no second RoPE and no scale of queries, as the published ones do not."""
    kinds = [FULL if layer % 6 == 5 else SLIDING for layer in range(layers)]
    silent = dict.fromkeys(["gemma3.attention.sliding_window_pattern", "gemma3.rope.freq_base_swa"])
    return {"num_hidden_layers": layers, "layer_types": kinds, "metadata": silent, "initializer_range": 0.03}


@pytest.mark.parametrize(("layers", "scalar"), [(7, 32), (62, 16)])
def test_what_gemma_3s_files_leave_out(tmp_path, layers, scalar):
    dense = write_gguf(tmp_path / "m.gguf", "gemma3", **FLOATS | deep(layers))
    config = GgufCheckpoint(tmp_path / "m.gguf").config
    assert (config.layer_types, config.query_pre_attn_scalar) == (dense.config.layer_types, scalar)
    assert config.rope_parameters[SLIDING] == {"rope_type": "default", "rope_theta": 1e4}


@needs("llama-debug")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *SHAPES,
        pytest.param("gemma3", deep(7), id="gemma3's defaults"),
        pytest.param("gemma3", deep(62), id="gemma3 27B"),
        pytest.param("gemma3", {"metadata": {"gemma3.attention.sliding_window": None}}, id="gemma3, no window"),
        pytest.param("gemma4", {"final_logit_softcapping": None, "initializer_range": 0.5}, id="gemma4, no cap named"),
    ],
)
def test_logits_are_llama_cpps(tmp_path, family, options):
    write_gguf(tmp_path / "m.gguf", family, **FLOATS | options)
    ids, expected = llama_cpp_logits(tmp_path / "m.gguf", tmp_path)
    assert relative_error(qtrain.load(tmp_path / "m.gguf", device="cpu")(ids).logits[0, -1], expected) < 5e-3


def test_layers_that_share_keys_may_have_unused_ones_of_their_own(tmp_path):
    def copied_to(layer):
        parts = ["attn_k", "attn_v", "attn_k_norm"]
        return lambda held: held.update({f"blk.{layer}.{part}.weight": held[f"blk.0.{part}.weight"] for part in parts})

    dense = write_gguf(tmp_path / "m.gguf", "gemma4", edit=copied_to(2))
    assert logit_error(qtrain.load(tmp_path / "m.gguf", device="cpu"), dense) < 1e-5
    write_gguf(tmp_path / "other.gguf", "gemma4", edit=copied_to(4))
    with pytest.raises(QtrainError, match=r"no place for the tensor blk\.4\.attn_k\.weight"):
        qtrain.load(tmp_path / "other.gguf")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expert_count", 128, "metadata has no gemma4.expert_used_count"),
        ("block_count", 2**31, "block_count is 2147483648, but there are only"),
        ("feed_forward_length", [96, 96], "feed_forward_length has 2 entries for 4 layers"),
        ("attention.head_count_kv", [2, 0, 2, 2], "head_count_kv holds 0"),
        ("attention.sliding_window_pattern", [True, False, True, True], "none in the last layer"),
        ("attention.shared_kv_layers", 1, "shared_kv_layers is 1, but those layers must follow"),
        ("attention.shared_kv_layers", 9, "shared_kv_layers is 9, but those layers must follow"),
        ("attention.key_length_swa", None, "metadata has no gemma4.attention.key_length_swa"),
        ("rope.dimension_count_swa", 16, "dimension_count_swa is 16"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused_by_name(tmp_path, key, value, message):
    write_gguf(tmp_path / "m.gguf", "gemma4", metadata={f"gemma4.{key}": value}, **FLOATS)
    with pytest.raises(QtrainError, match=message):
        qtrain.load(tmp_path / "m.gguf")


@pytest.mark.parametrize("name", ["rope_freqs.weight", "blk.1.layer_output_scale.weight"])
def test_a_missing_tensor_that_has_no_parameter_is_named(tmp_path, name):
    write_gguf(tmp_path / "m.gguf", "gemma4", edit=lambda tensors: tensors.pop(name), **FLOATS)
    with pytest.raises(QtrainError, match=f"no tensor {name}"):
        qtrain.load(tmp_path / "m.gguf")
