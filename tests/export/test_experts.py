"""Merging and exporting adapters on experts."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints.checkpoint import open_checkpoint
from qtrain.export import shards
from qtrain.export.dense_format import write_dense
from qtrain.export.gguf_lora import write_gguf_lora
from qtrain.export.gguf_model import write_gguf_model
from qtrain.export.merge import merge_but_experts
from qtrain.export.source_format import write_source_format
from qtrain.export.vllm_lora import why_not_vllm_lora, write_vllm_lora
from qtrain.training.adapter_files import load_adapter
from support.cases import only, slow
from support.compare import relative_error
from support.experts import ATTENTION, EXPERTS, FAMILIES, adapted_twins, packed_twin, tiny_mixture
from support.gguf_files import MIXTURES, gguf, llama_cpp_logits, needs, stored_tensors, write_gguf
from support.models import random_ids, trained, with_adapters
from support.shared import fixture_folder

pytestmark = pytest.mark.usefixtures("stock_qwen3_5_moe_on_the_cpu")

FOLDERS = ["moe-qwen3-gptq", "moe-gptoss-mxfp4", "moe-mixtral-ct-w4a16", "moe-qwen3-ct-w4a16", "moe-qwen3-ct-fp8-block"]
FOLDERS += ["family-deepseek-v3-fp8-block"]
GGUFS = ["moe-qwen3-gguf", "moe-qwen3-gguf-mxfp4"]


@torch.no_grad()
def logit_error(model, expected):
    ids = random_ids()
    return relative_error(model.eval()(ids).logits, expected.eval()(ids).logits)


def adapted(source, quantize=None, size=0.01, **lora):
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["o_proj"], "target_parameters": EXPERTS} | lora)
    model = peft.get_peft_model(load(source, quantize), config)
    for weight in trained(model).values():
        weight.data += size * torch.randn_like(weight)
    return model.eval()


def load(source, quantize=None):
    return qtrain.load(source, quantize, "float32", "cpu")


def merged_back(model, source, folder, windows=None):
    folder.mkdir()
    write_source_format(model, str(source), folder, windows, torch.device("cpu"))
    return load(folder)


def assert_carries_the_update(written, model):
    """In every matrix of every expert, on average, and in nothing else."""
    with model.disable_adapter():
        before = qtrain.merge(model, "float32").state_dict()
    wanted, made = (qtrain.merge(each, "float32").state_dict() for each in (model, written))
    assert sum(not torch.equal(wanted[name], old) for name, old in before.items() if ".experts." in name) >= 2
    for name, old in before.items():
        update, change = wanted[name] - old, made[name] - old
        if not update.any():
            assert not change.any(), name
            continue
        halves = (each.unflatten(-2, (2, -1)).flatten(-2) for each in (change * update, update.square()))
        shares = torch.div(*(each.sum(-1) for each in halves))
        assert shares.min() > 0.55 and shares.max() < 1.3, name


def stored(folder):
    files = [path for path in folder.glob("*.safetensors") if path.stem != "expected"]
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("family", only(["qwen3_moe", "gpt_oss"], FAMILIES))
def test_merge_gives_a_stock_model_and_leaves_the_source_alone(family):
    model, dense = adapted_twins(family, apart=family == "qwen3_moe")
    merged = qtrain.merge(qtrain.optimize(model))
    assert set(map(type, merged.modules())) == set(map(type, tiny_mixture(family).modules()))
    assert logit_error(merged, dense) < 1e-5
    for weight in merged.parameters():
        weight.data.zero_()
    assert logit_error(model, dense) < 1e-5


def test_merge_takes_dense_experts_biases_and_routers():
    targets = [*EXPERTS, "experts.down_proj_bias", "router.weight"]
    model = with_adapters(*(tiny_mixture("gpt_oss") for _ in range(2)), target_modules=[], target_parameters=targets)[1]
    assert logit_error(qtrain.merge(model), model) < 1e-5


@pytest.mark.parametrize("family", only(["mixtral", "granitemoe"], FAMILIES))
def test_a_dense_folder_keeps_its_bases_names(family, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 150_000)
    tiny_mixture(family).save_pretrained(source := tmp_path / "base")
    (folder := tmp_path / "merged").mkdir()
    write_dense(*merge_but_experts(model := adapted(source, "int4"), None), open_checkpoint(source), folder)
    assert stored(folder).keys() == stored(source).keys() and len(list(folder.glob("model-*.safetensors"))) > 2
    assert logit_error(AutoModelForCausalLM.from_pretrained(folder), model) < 1e-4


@pytest.mark.parametrize("name", only(FOLDERS[:2], FOLDERS + GGUFS))
def test_a_quantized_base_merges_to_its_familys_dense_layout(name, tmp_path):
    model = adapted(source := fixture_folder(name))
    write_dense(*merge_but_experts(model, None), open_checkpoint(source), tmp_path)
    assert any(".experts.0." in key for key in stored(tmp_path)) != ("gptoss" in name)
    assert logit_error(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), model) < 1e-4


@pytest.mark.parametrize("name", only(FOLDERS[:3], FOLDERS))
def test_in_the_source_format_only_codes_change_and_they_carry_the_update(name, tmp_path):
    model = adapted(source := fixture_folder(name))
    assert_carries_the_update(merged_back(model, source, tmp_path / "merged"), model)
    old, new = stored(source), stored(tmp_path / "merged")
    assert {key: (x.dtype, x.shape) for key, x in old.items()} == {key: (x.dtype, x.shape) for key, x in new.items()}
    changed = [key for key in old if not torch.equal(*(x[key].flatten().view(torch.uint8) for x in (old, new)))]
    assert all(key.endswith(("qweight", "weight_packed", "_blocks", "proj.weight")) for key in changed)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("granitemoe", "int4"),
        ("mixtral", "down_proj=int8,int4"),
        ("qwen3_moe", "fp8"),
        ("qwen3_moe", "experts=none,int8"),
        *(slow(family, "int4") for family in FAMILIES if family not in ("granitemoe", "qwen3_5_moe_text")),
        slow("qwen3_5_moe_text", "experts=int4,none"),  # whose gates are too narrow for GPTQ
    ],
)
def test_a_base_that_was_rounded_at_load_gets_a_layer_for_each_expert(family, quantize, tmp_path):
    sizes = {"moe_intermediate_size": 128} if quantize == "fp8" else {}
    tiny_mixture(family, **sizes).save_pretrained(source := tmp_path / "base")
    model = adapted(source, quantize, 0.02)
    assert_carries_the_update(merged_back(model, source, tmp_path / "merged"), model)
    assert any(".experts.3." in key for key in stored(tmp_path / "merged"))


@pytest.mark.parametrize(("quantize", "message"), [("nf4", "experts in NF4"), ("fp8", "share a block of FP8")])
def test_rounded_experts_that_no_format_holds_are_refused(quantize, message, tmp_path):
    tiny_mixture().save_pretrained(source := tmp_path / "base")
    with pytest.raises(QtrainError, match=message):
        merged_back(load(source, quantize), source, tmp_path / "merged")


def test_a_damaged_adapter_is_refused(tmp_path):
    tiny_mixture().save_pretrained(source := tmp_path / "base")
    model = adapted(source, "int4")
    model.base_model.model.model.layers[1].mlp.experts.lora_B.default.weight.data[0, 0] = torch.nan
    with pytest.raises(QtrainError, match=r"layers\.1\.mlp\.experts\.down_proj.*NaN"):
        merged_back(model, source, tmp_path / "merged")


def gguf_file(name):
    return next(fixture_folder(name).glob("*.gguf"))


@pytest.mark.parametrize("name", GGUFS)
@pytest.mark.parametrize("text", [None, slow("Experts are rounded at random, and the rest for their inputs. " * 9)])
def test_a_gguf_file_keeps_its_types(name, text, tmp_path):
    model = adapted(source := gguf_file(name), target_modules=["o_proj"] if text else [])
    write_gguf_model(model, str(source), path := tmp_path / "merged.gguf", None, text)
    assert_carries_the_update(load(path), model)
    assert [kind for kind, _ in stored_tensors(path).values()] == [kind for kind, _ in stored_tensors(source).values()]


@pytest.mark.parametrize("kind", ["F32", slow("Q8_0"), pytest.param("Q6_K", marks=needs("llama-quantize"))])
def test_a_gguf_files_experts_take_another_type_and_its_routers_do_not(kind, tmp_path):
    model = adapted(source := gguf_file(GGUFS[0]), size=0.03)
    write_gguf_model(model, str(source), path := tmp_path / "merged.gguf", kind, None)
    tensors = stored_tensors(path)
    assert (tensors["blk.0.ffn_down_exps.weight"][0], tensors["blk.0.ffn_gate_inp.weight"][0]) == (kind, "F32")
    assert logit_error(load(path), model) < (1e-4 if kind == "F32" else 0.15)


def test_a_gguf_loras_stacks_add_up_to_the_merged_change(tmp_path):
    model, dense = adapted_twins(use_rslora=True, rank_pattern={"gate_up_proj": 3})
    write_gguf_lora(model, path := tmp_path / "lora.gguf")
    lora = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    pairs = [[lora[f"blk.1.ffn_{part}_exps.weight.lora_{x}"] for x in "ab"] for part in ("gate", "up", "down")]
    gate, up, down = (8 / b.shape[-1] * b @ a for a, b in pairs)
    wrapper = dense.base_model.model.model.layers[1].mlp.experts
    assert relative_error(down, wrapper.get_delta_weight("default").detach()) < 1e-5
    assert relative_error(torch.cat([gate, up], 1), wrapper.base_layer.get_delta_weight("default").detach()) < 1e-5


@needs("llama-debug")
@pytest.mark.parametrize("family", ["qwen3moe", "llama"])
@torch.no_grad()
def test_llama_cpp_gives_the_adapted_logits_both_ways(family, tmp_path):
    write_gguf(source := tmp_path / "base.gguf", family, {}, "Q8_0", head_dim=16, **MIXTURES[family])
    model = adapted(source, size=0.05, target_modules=[])
    write_gguf_lora(model, tmp_path / "lora.gguf")
    write_gguf_model(model, str(source), tmp_path / "merged.gguf", None, None)
    ids, apart = llama_cpp_logits(source, tmp_path, "--lora", tmp_path / "lora.gguf")
    merged = llama_cpp_logits(tmp_path / "merged.gguf", tmp_path)[1]
    assert relative_error(apart, model(ids).logits[0, -1]) < 0.04
    assert relative_error(merged, load(tmp_path / "merged.gguf")(ids).logits[0, -1]) < 0.04
    assert relative_error(load(source)(ids).logits[0, -1], apart) > 0.12


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "lora", "key"),
    [
        ("qwen3_moe", {}, "mlp.experts.4.up_proj"),
        ("qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}, "mlp.experts.0.gate_proj"),
        ("mixtral", {"use_rslora": True, "rank_pattern": {"q_proj": 6}}, "block_sparse_moe.experts.3.w3"),
        slow("deepseek_v3", {}, "mlp.experts.7.down_proj"),
        slow("glm4_moe", {}, "mlp.experts.7.down_proj"),
        ("gpt_oss", {}, "mlp.experts.base_layer"),
        ("granitemoe", {"target_parameters": None}, "self_attn.q_proj"),
    ],
)
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_a_lora_for_vllm_opens_in_stock_peft_and_in_qtrain(family, lora, key, tmp_path):
    packed = packed_twin(dense := tiny_mixture(family))
    lora = {"target_modules": ATTENTION, "target_parameters": EXPERTS} | lora
    write_vllm_lora(model := with_adapters(copy.deepcopy(packed), copy.deepcopy(dense), **lora)[0], tmp_path)
    reason = why_not_vllm_lora(model)
    assert "--format vllm-lora" in reason if family not in ("gpt_oss", "granitemoe") else reason is None
    tensors = stored(tmp_path)
    assert f"base_model.model.model.layers.1.{key}.lora_A.weight" in tensors
    if family != "gpt_oss":
        rank = json.loads((tmp_path / "adapter_config.json").read_text())["r"]
        assert {len(tensor) for name, tensor in tensors.items() if "lora_A" in name} == {rank}
    for loaded in (peft.PeftModel.from_pretrained(dense, tmp_path), load_adapter(packed, str(tmp_path))):
        assert logit_error(loaded, model) < 1e-5


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("qwen3_moe", {"target_parameters": EXPERTS[1:]}, "must adapt just gate_up_proj and down_proj"),
        ("qwen3_moe", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("qwen3_moe", {"trainable_token_indices": [5]}, "trained token embeddings"),
        ("qwen3_moe", {"use_dora": True, "target_parameters": None}, "DoRA"),
        ("qwen3_moe", {"rank_pattern": {"q_proj": 513}}, "rank of at most 512"),
        ("granitemoe", {}, "no layout of granitemoe's expert adapters"),
    ],
)
def test_what_vllm_would_not_read_is_refused(family, lora, message, tmp_path):
    with pytest.raises(QtrainError, match=f"{message}.*qtrain merge") as refusal:
        write_vllm_lora(model := adapted_twins(family, **lora)[0], tmp_path)
    assert why_not_vllm_lora(model) == str(refusal.value)
