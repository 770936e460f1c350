import json
import weakref

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import qtrain
from qtrain import QtrainError, QuantLinear
from qtrain.checkpoints.rounding import ROUNDINGS
from qtrain.checkpoints.tensors import Tensors
from qtrain.layers.linear import stored_weight
from support.compare import relative_error
from support.gptq import edited_json, edited_tensors, write_gptq_folder
from support.models import random_ids, tiny_model


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("tied", [False, True])
def test_dense_and_rounded_models_follow_transformers(family, tied, tmp_path):
    dense, ids = tiny_model(family, tie_word_embeddings=tied), random_ids()
    dense.save_pretrained(tmp_path)
    expected = dense(ids).logits.detach()
    for quantize, tolerance in [(None, 1e-6), ("int8", 0.03), ("int4", 0.4), ("nf4", 0.4), ("fp8", 0.15)]:
        model = qtrain.load(tmp_path, quantize, device="cpu")
        assert relative_error(model(ids).logits, expected) < tolerance
        assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == tied
        assert not model.training and not any(p.requires_grad or p.is_meta for p in model.parameters())
        assert any(isinstance(module, QuantLinear) for module in model.modules()) == (quantize is not None)


@pytest.mark.parametrize(
    "rules", ["down_proj=int8, layers.0=none, nf4", {"down_proj": "int8", "layers.0": None, "*": "nf4"}]
)
def test_the_first_rule_that_matches_chooses_a_format(folder, rules):
    model = qtrain.load(folder, rules, device="cpu")
    expected = {
        "model.layers.0.mlp.down_proj": "int8",
        "model.layers.0.mlp.up_proj": "dense",
        "model.layers.1.mlp.up_proj": "NF4",
        "lm_head": "dense",
    }
    for name, form in expected.items():
        assert stored_weight(model.get_submodule(name)).format.name.startswith(form)


@pytest.mark.parametrize("stored", ["apart", "model.embed_tokens.weight", "lm_head.weight"])
def test_a_head_that_a_rule_names_is_rounded_and_the_embedding_is_not(stored, tmp_path):
    dense, ids = tiny_model(tie_word_embeddings=stored != "apart", num_hidden_layers=1), random_ids()
    dense.save_pretrained(tmp_path)
    if stored != "apart":
        with edited_tensors(tmp_path) as tensors:
            tensors[stored] = tensors.pop("model.embed_tokens.weight")
    model = qtrain.load(tmp_path, "lm_head=int8", device="cpu")
    model.tie_weights()
    assert [name for name, module in model.named_modules() if isinstance(module, QuantLinear)] == ["lm_head"]
    assert torch.equal(model.model.embed_tokens.weight, dense.model.embed_tokens.weight)
    assert 0 < relative_error(model(ids).logits, dense(ids).logits.detach()) < 0.01


def test_a_checkpoint_saved_without_its_head(tmp_path):
    dense, ids = tiny_model("gpt2"), random_ids()
    dense.transformer.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8)  # the causal mask, as the original GPT-2 files hold it
    torch.testing.assert_close(qtrain.load(tmp_path, device="cpu")(ids).logits, dense(ids).logits)


def test_a_head_that_differs_from_its_tied_embedding_is_kept(folder):
    expected = AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
    with edited_json(folder / "config.json") as config:
        config["tie_word_embeddings"] = True
    model = qtrain.load(folder, device="cpu")
    model.tie_weights()
    assert torch.equal(model.lm_head.weight, expected) and not model.config.tie_word_embeddings


def test_dtype_and_generation_defaults(folder, device):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    model = qtrain.load(folder, "int4", "bfloat16", device)
    assert model(random_ids().to(device)).logits.dtype == model.dtype == torch.bfloat16
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert model.generation_config.eos_token_id == [2, 7]
    assert qtrain.load(folder, device=device).dtype == (torch.float32 if device.type == "cpu" else torch.bfloat16)


def test_rounding_holds_one_dense_layer_at_a_time(device, tmp_path, monkeypatch):
    tiny_model(num_hidden_layers=8).save_pretrained(tmp_path)
    rounded, take, round_to_nearest = [], Tensors.take_floats, ROUNDINGS["int4"]

    def checked_take(*arguments):
        assert all(reference() is None for reference in rounded)
        return take(*arguments)

    def noted_rounding(dense):
        assert dense.device.type == device.type
        rounded.append(weakref.ref(dense))
        return round_to_nearest(dense)

    monkeypatch.setattr(Tensors, "take_floats", checked_take)
    monkeypatch.setitem(ROUNDINGS, "int4", noted_rounding)
    qtrain.load(tmp_path, "int4", device=device)
    assert len(rounded) == 8 * 7


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize("fault", ["missing", "misshapen", "integer"])
def test_no_layer_is_left_random(folder, quantize, name, fault):
    with edited_tensors(folder) as tensors:
        tensor = tensors.pop(name)
        if fault != "missing":
            tensors[name] = tensor[1:] if fault == "misshapen" else tensor.to(torch.int8)
    with pytest.raises(QtrainError, match=name):
        qtrain.load(folder, quantize)


def test_a_tensor_with_no_place_is_refused(folder):
    with edited_json(folder / "config.json") as config:
        config["num_hidden_layers"] = 1
    with pytest.raises(QtrainError, match=r"no place for the tensor model\.layers\.1\."):
        qtrain.load(folder)


def test_experts_outside_transformers_interface_are_refused(tmp_path):
    tiny_model("llama4_text", num_local_experts=2, intermediate_size_mlp=96).save_pretrained(tmp_path)
    with pytest.raises(QtrainError, match="llama4_text's experts do not follow transformers' experts interface"):
        qtrain.load(tmp_path, "int4")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (
            "model.safetensors",
            lambda data: data[:-300],
            r"damaged.*cut off in the tensor model\.layers\.1\.self_attn\.v",
        ),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is damaged"),
        ("model.safetensors", lambda data: data[:9] + data[10:], "model.safetensors is damaged"),
        ("model.safetensors", None, "no weights file"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"alpaca"'), "model_type 'alpaca'"),
        ("config.json", lambda data: data.replace(b'"hidden_size": 64', b'"hidden_size": "wide"'), "hidden_size"),
        ("config.json", None, "config.json is missing"),
    ],
)
def test_a_damaged_file_is_named(folder, file, damage, message):
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage:
        (folder / file).write_bytes(damage(data))
    with pytest.raises(QtrainError, match=message):
        qtrain.load(folder)


@pytest.mark.parametrize("fields", [{"hidden_act": "SiLU"}, {"rope_parameters": {"rope_type": "SiLU"}}])
def test_an_unknown_name_in_the_config_is_named(folder, fields):
    with edited_json(folder / "config.json") as config:
        config.update(fields)
    with pytest.raises(QtrainError, match=r"config\.json.*'SiLU'"):
        qtrain.load(folder)


def test_a_config_with_a_byte_order_mark(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    assert qtrain.load(folder).config.hidden_size == 64


def test_pickled_objects_are_not_loaded(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": json.JSONDecoder}, folder / "pytorch_model.bin")
    with pytest.raises(QtrainError, match="runs no pickled code"):
        qtrain.load(folder)


def test_bad_arguments_are_refused(folder, tmp_path):
    write_gptq_folder(tiny_model(), tmp_path / "gptq")
    for arguments, message in [
        ((folder, "int5"), "quantize is 'int5'"),
        ((folder, "up=int8,nf4"), "quantize names up, but"),
        ((folder, None, None, "auto"), "device is 'auto'"),
        ((folder, None, torch.int8), "dtype is"),
        ((tmp_path / "gptq", "int4"), "quantized already"),
        ((folder / "config.json",), "give the checkpoint's folder"),
        ((folder / "absent",), "no such folder"),
    ]:
        with pytest.raises(QtrainError, match=message):
            qtrain.load(*arguments)


def test_a_quantized_base_is_not_saved_as_a_folder_that_would_load_at_random(folder):
    with pytest.raises(QtrainError, match=r"qtrain\.merge"):
        qtrain.load(folder, "int4").save_pretrained(folder / "saved")


def test_a_tensor_in_two_shards_must_be_the_same_in_both(tmp_path):
    paths = [tmp_path / f"{index}.safetensors" for index in range(3)]
    for path, value in zip(paths, (1.0, 1.0, 2.0), strict=True):
        save_file({"norm.weight": torch.full((2,), value)}, path)
    assert Tensors.open(paths[:2]).take("norm.weight").tolist() == [1, 1]
    with pytest.raises(QtrainError, match=r"norm\.weight is stored twice .* in 2\.safetensors"):
        Tensors.open(paths)


def test_a_config_with_infinity_as_transformers_writes_it(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "num_hidden_layers": 1}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("mamba2", **sizes)).save_pretrained(tmp_path)
    assert qtrain.load(tmp_path, device="cpu").config.time_step_limit[1] == float("inf")
