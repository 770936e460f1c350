import json

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import qtrain
from qtrain.checkpoints.gguf import GgufCheckpoint
from qtrain.errors import QtrainError
from qtrain.export.gguf_lora import write_gguf_lora
from qtrain.export.gguf_model import write_gguf_model
from support.compare import relative_error
from support.gguf_files import GEMMAS, llama_cpp_logits, needs, stored_fields, stored_tensors, write_gguf
from support.models import random_ids, with_adapters
from support.runs import qtrain_command

FLOATS = {"kinds": {}, "kind": "F32"}
IN_BLOCKS = r".*layers\.\d+\..*(_proj|_gate|_projection)"

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")


def adapted(source, family, lora, **options):
    dense = write_gguf(source, family, **options)
    return with_adapters(qtrain.load(source, device="cpu"), dense, **lora)[0].eval()


def export(model, source, kind=None, text=None):
    write_gguf_model(model, str(source), path := source.with_name("out.gguf"), kind, text)
    return path


@torch.no_grad()
def logit_error(path, model, ids):
    return relative_error(qtrain.load(path, device="cpu")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", GEMMAS)
def test_a_merge_holds_adapted_embeddings_and_trained_norms_and_keeps_the_rest(tmp_path, family):
    targets = ["embed_tokens", "embed_tokens_per_layer", "per_layer_model_projection", "q_proj"]
    lora = {"target_modules": targets, "modules_to_save": ["q_norm"]}
    model = adapted(source := tmp_path / "m.gguf", family, lora, **FLOATS)
    before, after = stored_tensors(source), stored_tensors(path := export(model, source))
    assert logit_error(path, model, random_ids()) < 2e-5
    changed = {name.split(".")[-2] for name in after if after[name] != before.get(name)}
    per_layer = {"per_layer_token_embd", "per_layer_model_proj"} if family == "gemma4" else set()
    assert changed == {"token_embd", "output", "attn_q", "attn_q_norm"} | per_layer
    counts = {"GGUF.tensor_count": None}
    assert stored_fields(path) | counts == stored_fields(source) | counts


@pytest.mark.parametrize("family", GEMMAS)
def test_the_commands_dense_merge_opens_in_transformers(tmp_path, family):
    model = adapted(tmp_path / "m.gguf", family, {})
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    qtrain_command("merge", adapter=tmp_path / "adapter", dtype="float32", output_dir=tmp_path / "out")
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), random_ids()
    assert relative_error(merged(ids).logits.detach(), model(ids).logits.detach()) < 2e-5
    if family == "gemma3":  # as transformers 4 reads them
        config = json.loads((tmp_path / "out" / "config.json").read_text())
        assert (config["rope_theta"], config["rope_local_base_freq"], config["rope_scaling"]["factor"]) == (1e3, 100, 8)


@pytest.mark.sampled
@pytest.mark.parametrize("family", GEMMAS)
def test_calibration_adds_less_noise_than_stochastic_rounding(tmp_path, family):
    write_gguf(source := tmp_path / "m.gguf", family, kinds={}, kind="Q4_0")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=1)
    model, text = peft.get_peft_model(qtrain.load(source, device="cpu"), config), " ".join(map(str, range(300)))
    ids = torch.tensor([GgufCheckpoint(source).tokenizer().encode(text)[300:500]])
    stochastic = logit_error(export(model, source), model, ids)
    assert logit_error(export(model, source, None, text), model, ids) < 0.6 * stochastic


@needs("llama-debug")
@pytest.mark.parametrize("family", GEMMAS)
@pytest.mark.parametrize("tied", [True, False])
def test_llama_cpp_gives_the_adapted_logits_both_ways(tmp_path, family, tied):
    lora = {"target_modules": IN_BLOCKS if tied else f"{IN_BLOCKS}|.*embed_tokens|lm_head"}
    model = adapted(source := tmp_path / "m.gguf", family, lora, tie_word_embeddings=tied, **FLOATS)
    write_gguf_lora(model, tmp_path / "lora.gguf")
    ids, apart = llama_cpp_logits(source, tmp_path, "--lora", tmp_path / "lora.gguf")
    expected = model(ids).logits[0, -1].detach()
    assert relative_error(apart, expected) < 5e-3
    assert relative_error(llama_cpp_logits(export(model, source), tmp_path)[1], expected) < 5e-3


@pytest.mark.parametrize("name", ["per_layer_model_projection", "embed_tokens_per_layer"])
def test_an_adapter_that_llama_cpp_would_pass_over_is_refused(tmp_path, name):
    model = adapted(tmp_path / "m.gguf", "gemma4", {"target_modules": [name, "q_proj"]})
    with pytest.raises(QtrainError, match=f"applies no adapter to {name}"):
        write_gguf_lora(model, tmp_path / "lora.gguf")


def test_a_multimodal_bases_adapter_fits_the_text_models_file(tmp_path):
    text = write_gguf(source := tmp_path / "m.gguf", "gemma3").config
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=tower)

    def write(targets):
        base = AutoModelForImageTextToText.from_config(config)
        write_gguf_lora(peft.get_peft_model(base, peft.LoraConfig(target_modules=targets)), tmp_path / "lora.gguf")

    write(r".*language_model.*q_proj")
    names = {f"{name}.lora_{letter}" for name in stored_tensors(source) if ".attn_q." in name for letter in "ab"}
    assert stored_tensors(tmp_path / "lora.gguf").keys() == names
    assert stored_fields(tmp_path / "lora.gguf")["general.architecture"][0] == "gemma3"
    with pytest.raises(QtrainError, match=r"no place for model\.vision_tower"):
        write(["q_proj"])
