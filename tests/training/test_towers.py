import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints import load, skeleton
from qtrain.settings import TrainSettings
from qtrain.training import adapters
from qtrain.training.adapter_files import load_adapter
from support.cases import only
from support.models import VOCABULARY, random_ids, tiny_model, trained
from support.runs import adapter_bytes, metrics, qtrain_command
from support.tokenizer import tiny_tokenizer
from support.wrappers import in_tower, write_family

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "head_dim": 16}


def gemma3():
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)
    return transformers.AutoModelForCausalLM.from_config(config)


def gemma4():
    text = TEXT | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
    vision = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 4}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, audio_config=None)
    return transformers.AutoModelForCausalLM.from_config(config)


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "settings",
    [{}, {"target_modules": ["k_proj", "v_proj"]}, {"target_modules": ["o_proj"], "modules_to_save": ["mlp"]}],
    ids=["all-linear", "named", "saved"],
)
@pytest.mark.parametrize("build", [gemma3, gemma4])
def test_all_that_is_trained_is_reached_by_text_and_loads_in_stock_peft(build, settings, tmp_path):
    (base := build()).save_pretrained(tmp_path / "base")
    model, ids = adapters.add_adapters(base, TrainSettings(**settings)), random_ids()
    for parameter in trained(model).values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    (output := model(input_ids=ids, labels=ids)).loss.backward()
    assert all(parameter.grad is not None for parameter in trained(model).values())
    if not settings:
        linears = [part for part in build().model.language_model.modules() if isinstance(part, torch.nn.Linear)]
        assert len(trained(model)) == 2 * (len(linears) - (build is gemma4))  # less per_layer_model_projection

    model.save_pretrained(tmp_path / "adapter")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "adapter", is_trainable=True)
    assert trained(stock).keys() == trained(model).keys()
    torch.testing.assert_close(stock(input_ids=ids).logits, output.logits)


@pytest.mark.parametrize("setting", ["target_modules", "modules_to_save"])
def test_a_name_that_only_a_tower_has_is_refused(setting):
    with pytest.raises(QtrainError, match=f"{setting} names fc1, but the text model's layers are down_proj"):
        adapters.add_adapters(gemma3(), TrainSettings(**{setting: ["fc1"]}))


def test_a_text_model_keeps_the_names_that_it_was_given():
    settings = TrainSettings(target_modules=["q_proj"], modules_to_save=["norm"])
    config = adapters.add_adapters(tiny_model(), settings).peft_config["default"]
    assert (config.target_modules, config.modules_to_save) == ({"q_proj"}, ["norm"])


@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_a_run_with_adapters_on_a_tower_resumes_and_opens(train, tmp_path, monkeypatch, capsys):
    options = {"model": saved(gemma3(), tmp_path / "base"), "quantize": "none", "eval_data": tmp_path / "data.jsonl"}
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "towers", lambda base: [])
        whole = train("whole", **options, max_steps=2, sample_tokens=0)
        train("run", **options, max_steps=1, sample_tokens=0)
    run = train("run", "--resume", **options, max_steps=2)
    assert any("vision_tower" in name for name in load_file(run / "adapter_model.safetensors"))
    assert adapter_bytes(run) == adapter_bytes(whole)
    capsys.readouterr()
    qtrain_command("eval", adapter=run, data=tmp_path / "data.jsonl", dtype="float32")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(metrics(run, "eval_loss")[2], rel=1e-4)


@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
@pytest.mark.parametrize(
    ("family", "targets"), only([("gemma4", "q_proj,v_proj")], [("gemma4", "q_proj,v_proj"), ("gemma4", "all-linear")])
)
def test_a_run_on_a_wrapper_adapts_only_its_text_model(family, targets, train, tmp_path):
    write_family(tmp_path / "base", family)
    run = train("run", model=tmp_path / "base", target_modules=targets, max_steps=1)
    assert not any(map(in_tower, stored := load_file(run / "adapter_model.safetensors")))
    assert all(tensor.any() for tensor in stored.values())


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "modules_to_save": ["norm"], "trainable_token_indices": [5]},
        {"target_modules": r"model\.layers\.\d\.mlp\..*_proj", "rank_pattern": {r"^model\.layers\.1\.mlp\.up_proj": 2}},
        {"target_modules": ["up_proj", "lm_head"], "alpha_pattern": {"model.layers.0.mlp.up_proj": 3}},
    ],
)
def test_an_adapter_of_the_text_model_alone_opens_on_the_wrapper(options, tmp_path):
    write_family(tmp_path / "base", "qwen3_5")
    alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert not hasattr(alone.model, "visual")
    alone, ids = peft.get_peft_model(alone, peft.LoraConfig(task_type="CAUSAL_LM", **options)), random_ids()
    for parameter in trained(alone).values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    alone.save_pretrained(tmp_path / "adapter")
    model = load_adapter(qtrain.load(tmp_path / "base", device="cpu"), str(tmp_path / "adapter"))
    torch.testing.assert_close(model(input_ids=ids).logits, alone(input_ids=ids).logits)


@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_a_run_on_the_text_model_alone_resumes_and_merges_on_the_wrapper(train, tmp_path, monkeypatch):
    dense = write_family(base := tmp_path / "base", "qwen3_5")
    options = {"model": base, "sample_tokens": 0, "batch_size": 1}
    with monkeypatch.context() as patch:  # as AutoModelForCausalLM builds it
        patch.setattr(load, "build_skeleton", lambda config, dtype, *_: skeleton.build_skeleton(text_of(config), dtype))
        whole = train("whole", **options, max_steps=2)
        run = train("run", **options, max_steps=1)
    qtrain_command("merge", adapter=run, output_dir=tmp_path / "merged")
    assert load_file(tmp_path / "merged/model.safetensors").keys() == dense.state_dict().keys()

    train("run", "--resume", **options, max_steps=2)
    expected, resumed = (load_file(folder / "adapter_model.safetensors") for folder in (whole, run))
    expected = {name.replace(".layers.", ".language_model.layers."): tensor for name, tensor in expected.items()}
    torch.testing.assert_close(resumed, expected, rtol=0, atol=1e-3 if torch.cuda.is_available() else 1e-6)


def text_of(config):
    config.text_config.name_or_path = config.name_or_path
    return config.text_config
