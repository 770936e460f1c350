"""A merged folder is its base's, with the trained model's weights."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qtrain
from qtrain.export.narrowing import narrowed
from support.compare import relative_error
from support.gptq import edited_json
from support.models import random_ids, tiny_model, trained
from support.runs import qtrain_command, write_model
from support.tokenizer import CHATML, tiny_tokenizer

TEXT = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def read_json(path):
    return json.loads(path.read_text())


def save_adapter(base, folder, size=0.05, **options):
    options = {"target_modules": r".*layers\.\d\.mlp\.(up|down)_proj"} | options
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for parameter in trained(model).values():
        parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def mlp_weights(model):
    return torch.cat([weight.flatten() for name, weight in model.state_dict().items() if ".mlp." in name])


def share_kept(merged, base, exact):
    """The merged change, along the trained one."""
    update = exact.float() - base.float()
    return ((merged.float() - base.float()) * update).sum() / update.square().sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrowing_takes_one_of_the_two_neighbours_and_is_right_on_average(dtype):
    step = torch.finfo(dtype).eps
    for value, neighbours in [(1 + step / 8, {1, 1 + step}), (-1 + step / 16, {-1, -1 + step / 2}), (0, {0})]:
        result = narrowed(torch.full((200, 200), float(value)).T, dtype).double()
        assert set(result.unique().tolist()) == neighbours
        assert result.mean().item() == pytest.approx(value, abs=step / 100)


def test_an_update_far_below_a_step_of_bfloat16_survives(tmp_path):
    tiny_model(intermediate_size=1024).bfloat16().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    model = save_adapter(qtrain.load(tmp_path / "base", device="cpu"), tmp_path / "adapter", size=1e-4)
    for name in ("merged", "again"):
        qtrain_command("merge", adapter=tmp_path / "adapter", output_dir=tmp_path / name)
    base, merged, again = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged", "again"))
    exact, name = model.merge_and_unload().state_dict(), "model.layers.0.mlp.up_proj.weight"

    assert share_kept(exact[name].bfloat16(), base[name], exact[name]) < 0.4
    assert merged[name].dtype == torch.bfloat16
    assert share_kept(merged[name], base[name], exact[name]) == pytest.approx(1, abs=0.05)
    assert torch.equal(merged["lm_head.weight"], base["lm_head.weight"])
    torch.testing.assert_close(again, merged, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_tables_that_were_trained_tied_stay_tied_in_16_bits():
    config = peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True, init_lora_weights=False)
    merged = qtrain.merge(peft.get_peft_model(tiny_model(tie_word_embeddings=True), config), "bfloat16")
    assert merged.config.tie_word_embeddings


@pytest.mark.parametrize("gptq", [False, True])
def test_the_config_is_the_bases_own(gptq, tmp_path):
    write_model(tmp_path / "base", "qwen3", gptq=gptq)
    with edited_json(tmp_path / "base" / "config.json") as config:
        del config["rope_parameters"], config["dtype"]
        config |= {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "torch_dtype": "float32"}
    qtrain_command("merge", model=tmp_path / "base", dtype="bfloat16", output_dir=tmp_path / "merged")
    config.pop("quantization_config", None)
    assert read_json(tmp_path / "merged" / "config.json") == config | {"torch_dtype": "bfloat16"}


def test_a_gguf_bases_rope_is_where_older_readers_look(tmp_path):
    from support.gguf_files import write_gguf  # skips without the gguf package

    write_gguf(tmp_path / "base.gguf", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    qtrain_command("merge", model=tmp_path / "base.gguf", dtype="float32", output_dir=tmp_path / "merged")
    assert read_json(tmp_path / "merged" / "config.json")["rope_theta"] == 500
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), random_ids()
    assert relative_error(merged(ids).logits, qtrain.load(tmp_path / "base.gguf", device="cpu")(ids).logits) < 1e-4


def gemma3():
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=TEXT, vision_config=tower, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(config)


def qwen3_5():
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    text = TEXT | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
    text |= {"linear_num_value_heads": 1, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower | {"num_position_embeddings": 4})
    return transformers.Qwen3_5ForConditionalGeneration(config)


@pytest.mark.parametrize("build", [gemma3, qwen3_5])
def test_a_multimodal_model_comes_back_with_its_tower_and_processor(build, tmp_path):
    (whole := build()).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    (base / "chat_template.json").write_text('{"chat_template": "not the one that was trained"}')
    model = save_adapter(qtrain.load(base, device="cpu"), tmp_path / "adapter")
    qtrain_command("merge", adapter=tmp_path / "adapter", output_dir=(merged := tmp_path / "merged"))

    assert load_file(merged / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert read_json(merged / "config.json") == read_json(base / "config.json")
    assert read_json(merged / "preprocessor_config.json") == {"size": 28}
    assert read_json(merged / "chat_template.json") == {"chat_template": CHATML}
    ids = random_ids()
    assert relative_error(type(whole).from_pretrained(merged)(ids).logits, model(ids).logits) < 1e-4


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
def test_a_trained_head_joins_a_checkpoint_that_was_saved_without_one(tmp_path):
    tiny_model("gpt2").transformer.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    base = qtrain.load(tmp_path / "base", device="cpu")
    model = save_adapter(base, tmp_path / "adapter", target_modules=["c_fc"], modules_to_save=["lm_head"])
    qtrain_command("merge", adapter=tmp_path / "adapter", output_dir=tmp_path / "merged")
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), random_ids()
    assert relative_error(merged(ids).logits, model.eval()(ids).logits) < 1e-4


def test_a_gguf_model_in_bfloat16_keeps_the_update_and_the_stop_tokens(tmp_path):
    from support.gguf_files import write_gguf

    write_gguf(tmp_path / "quantized.gguf")
    qtrain_command(
        "merge", model=tmp_path / "quantized.gguf", format="gguf", gguf_type="BF16", output_dir=tmp_path / "base"
    )
    base = qtrain.load(tmp_path / "base" / "model.gguf", device="cpu")
    base.generation_config.eos_token_id = stops = [*base.generation_config.eos_token_id, 77]
    before = mlp_weights(base)
    model = save_adapter(base, tmp_path / "adapter", size=1e-4)
    qtrain_command("merge", adapter=tmp_path / "adapter", format="gguf", output_dir=tmp_path / "merged")

    merged = qtrain.load(tmp_path / "merged" / "model.gguf", device="cpu")
    exact = mlp_weights(model.merge_and_unload())
    assert share_kept(exact.bfloat16(), before, exact) < 0.7
    assert share_kept(mlp_weights(merged), before, exact) == pytest.approx(1, abs=0.05)
    assert set(merged.generation_config.eos_token_id) == set(stops)
