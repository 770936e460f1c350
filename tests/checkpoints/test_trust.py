"""A checkpoint is data: it runs no code, and names no file outside its folder."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import qtrain
from qtrain import QtrainError
from qtrain.settings import ModelSettings
from qtrain.training.tokenizer import load_tokenizer
from support.gguf_files import write_gguf
from support.gptq import edited_json
from support.loading import assert_loads_as
from support.models import random_ids, tiny_model
from support.tokenizer import tiny_tokenizer

OWN_CODE = "raise SystemExit('the checkpoint ran its code')"


@pytest.fixture
def dense(tmp_path):
    """Saved with code for its config, model, tokenizer and generation."""
    (model := tiny_model()).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    (tmp_path / "custom_generate").mkdir()
    (tmp_path / "custom_generate" / "generate.py").write_text(OWN_CODE)
    for name, fields in {
        "config.json": {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}},
        "generation_config.json": {},
    }.items():
        with edited_json(tmp_path / name) as content:
            content.update(fields, trust_remote_code=True)
    return model


def test_a_known_architecture_runs_on_transformers_own_classes(dense, tmp_path):
    model, ids = assert_loads_as(tmp_path, dense), random_ids(1)
    assert torch.equal(model.generate(ids, max_new_tokens=2), dense.generate(ids, max_new_tokens=2))
    assert load_tokenizer(ModelSettings(model=str(tmp_path)))("so yes") == tiny_tokenizer()("so yes")


def test_what_needs_its_own_code_is_refused(dense, tmp_path):
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(QtrainError, match="tokenizer has Python code of its own, and qtrain runs no remote code"):
        load_tokenizer(ModelSettings(model=str(tmp_path)))
    with edited_json(tmp_path / "config.json") as config:
        config["model_type"] = "own"
    with pytest.raises(QtrainError, match="'own' needs the checkpoint's own Python code"):
        qtrain.load(tmp_path)


def test_classes_that_the_program_registers_are_used(dense, tmp_path):
    class RegisteredConfig(LlamaConfig):
        model_type = "registered-by-a-test"

    class RegisteredModel(LlamaForCausalLM):
        config_class = RegisteredConfig

    AutoConfig.register(RegisteredConfig.model_type, RegisteredConfig)
    AutoModelForCausalLM.register(RegisteredConfig, RegisteredModel)
    with edited_json(tmp_path / "config.json") as config:
        config["model_type"] = RegisteredConfig.model_type
    assert type(assert_loads_as(tmp_path, dense)) is RegisteredModel


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal", "experts_implementation"])
def test_a_config_cannot_ask_for_a_kernel_from_the_hub(dense, tmp_path, key):
    with edited_json(tmp_path / "config.json") as config:
        config[key] = "not a repository/kernel"
    config = assert_loads_as(tmp_path, dense).config
    assert config._attn_implementation == "sdpa" and "kernel" not in str(vars(config))


@pytest.mark.parametrize("name", ["../{}", "sub/../../{}", "{parent}/{}"])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, name):
    tiny_model().save_pretrained(folder := tmp_path / "model", max_shard_size="200KB")
    (folder / "sub").mkdir()
    with edited_json(folder / "model.safetensors.index.json") as index:
        for shard in set(index["weight_map"].values()):
            (folder / shard).rename(tmp_path / shard)
        index["weight_map"] = {key: name.format(shard, parent=tmp_path) for key, shard in index["weight_map"].items()}
    with pytest.raises(QtrainError, match="outside its folder"):
        qtrain.load(folder)


@pytest.mark.parametrize("name", ["x" * 999, "a\0b", "", "."])
def test_a_shard_with_an_impossible_name_is_missing(tmp_path, name):
    tiny_model().save_pretrained(tmp_path, max_shard_size="200KB")
    with edited_json(tmp_path / "model.safetensors.index.json") as index:
        index["weight_map"]["lm_head.weight"] = name
    with pytest.raises(QtrainError, match="which is missing"):
        qtrain.load(tmp_path)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_snapshot_in_the_hubs_cache_is_made_of_links(tmp_path, is_gguf):
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    if is_gguf:
        dense = write_gguf(snapshot / "m.gguf", parts=2)
    else:
        (dense := tiny_model()).save_pretrained(snapshot, max_shard_size="200KB")
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert_loads_as(snapshot, dense)
