"""Packed experts and their adapters, against stock PEFT over a dense twin."""

import copy

import peft
import pytest
import torch

import qtrain
from qtrain import QtrainError
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.fused.by_document import ByDocument
from qtrain.layers.matmul import choice
from qtrain.model_parts import language_model_of
from support.compare import relative_error
from support.experts import ATTENTION, EXPERTS, FAMILIES, adapted_twins, packed_twin, tiny_mixture
from support.models import assert_same_gradients, joined, loss_and_gradients, random_ids, with_adapters

pytestmark = pytest.mark.usefixtures("stock_qwen3_5_moe_on_the_cpu")


def assert_alike(model, dense, tolerance=1e-4, **inputs):
    inputs = {"input_ids": random_ids()} | inputs
    assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), tolerance)


def cosine(model, dense, ids):
    return torch.cosine_similarity(*(joined(loss_and_gradients(x, input_ids=ids)[1]) for x in (model, dense)), dim=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_fuses_whole_and_has_the_dense_gradients(family, device):
    model, dense = adapted_twins(family, device)
    if device.type == "cpu":
        assert_alike(model, dense)
    report = engine_of(qtrain.optimize(model)).report()
    assert not report.unfused and any(name.endswith(".experts") for name in report.fused)
    leaves = [leaf for path, leaf in engine_of(model).layers[-1].leaves.items() if path.endswith("experts")]
    assert leaves[0].glu and not any(isinstance(x, ByDocument) for x in engine_of(model).layers[-1].leaves.values())
    assert_alike(model, dense)
    MemoryPlan(0, 2, 0).apply(engine_of(model))
    assert_alike(model, dense)
    MemoryPlan(0, 2, 0, tile=12).apply(engine_of(model))
    assert_alike(model, dense)


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["auto", "decode", "stream", "cpu", "torch"])
def test_gate_and_up_may_be_held_apart_on_any_back_end(backend, any_device):
    model, dense = adapted_twins(device=any_device, apart=True, sizes={"num_hidden_layers": 1})
    assert_alike(qtrain.set_phase(model, "train", backend=backend), dense)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_dense_experts_fuse_too(family, device):
    dense = tiny_mixture(family)
    model, dense = with_adapters(
        copy.deepcopy(dense).to(device), dense, target_modules=ATTENTION, target_parameters=EXPERTS
    )
    assert_alike(qtrain.optimize(model), dense)
    assert "layers.0.mlp.experts.down_proj" in engine_of(model).report().matmuls


@pytest.mark.parametrize(
    "lora",
    [
        {"target_parameters": EXPERTS[1:]},
        {"target_parameters": None},
        {"target_modules": "all-linear", "target_parameters": None},  # which PEFT turns into the router and the experts
        {"rank_pattern": {"experts.gate_up_proj": 7}, "use_rslora": True},
    ],
    ids=["down", "attention", "all-linear", "ranks"],
)
def test_any_of_pefts_targets(lora, device):
    model, dense = adapted_twins(device=device, **lora)
    assert_alike(model, dense)
    assert_alike(qtrain.optimize(model), dense)


def test_wide_layers_are_not_taken_to_mix_tokens():
    model = qtrain.optimize(tiny_mixture(hidden_size=1024, num_experts=32, num_hidden_layers=1).requires_grad_(False))
    assert "layers.0.mlp" not in engine_of(model).report().fused


def test_trained_biases_get_their_gradients(device):
    model, dense = adapted_twins("gpt_oss", device)
    for name, weight in (*model.named_parameters(), *dense.named_parameters()):
        if name.endswith("proj_bias"):
            weight.requires_grad_()
    assert_alike(qtrain.optimize(model), dense)


def test_adapters_may_be_switched_joined_and_disabled(device):
    model, dense = adapted_twins(device=device)
    qtrain.optimize(model)
    for each in (model, dense):
        torch.manual_seed(1)
        each.add_adapter(
            "other", peft.LoraConfig(r=3, target_modules=ATTENTION, target_parameters=EXPERTS, init_lora_weights=False)
        )
    for names in (["other"], ["default", "other"]):
        for each in (model, dense):
            each.base_model.set_adapter(names)
        assert_alike(model, dense)
    ids = random_ids()
    with model.disable_adapter(), dense.disable_adapter(), torch.no_grad():
        assert relative_error(model(ids.to(device)).logits, dense(ids).logits) < 1e-5


def test_an_adapter_opens_in_stock_peft_and_back(tmp_path):
    dense = tiny_mixture()
    packed = packed_twin(dense)
    model, _ = with_adapters(
        copy.deepcopy(packed), copy.deepcopy(dense), target_modules=ATTENTION, target_parameters=EXPERTS
    )
    model.save_pretrained(tmp_path)
    ids = random_ids()
    with torch.no_grad():
        for base in (dense, packed):
            assert relative_error(peft.PeftModel.from_pretrained(base, tmp_path)(ids).logits, model(ids).logits) < 1e-5


def test_adapters_on_packed_experts_biases_are_refused():
    with pytest.raises(QtrainError, match="no adapter on down_proj_bias"):
        adapted_twins("gpt_oss", target_parameters=["experts.down_proj_bias"])


def test_a_base_whose_parameters_were_replaced_takes_adapters():
    model = packed_twin(dense := tiny_mixture("gpt_oss"))
    model.load_state_dict(model.state_dict(), assign=True)
    assert_alike(*with_adapters(model, dense, target_modules=ATTENTION, target_parameters=EXPERTS))


def test_peft_cannot_merge_into_packed_experts():
    model, _ = adapted_twins()
    with pytest.raises(QtrainError, match="has changed nothing"):
        model.merge_and_unload()


def test_a_hook_on_the_experts_is_called(device):
    model, dense = adapted_twins(device=device)
    for each in (qtrain.optimize(model), dense):
        experts = language_model_of(each).model.layers[0].mlp.experts.get_base_layer()
        experts.register_forward_hook(lambda _, __, out: 3 * out)
    assert_alike(model, dense)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("compute", "least"), [("int8", 0.99), ("fp8", 0.9)])
def test_8_bits_keep_the_gradient_where_experts_have_many_rows(family, compute, least, device, monkeypatch):
    """Every token takes every expert, so that rounding changes no choice."""
    sizes = {"num_experts_per_tok": 4, "num_experts" if "qwen" in family else "num_local_experts": 4}
    model, dense = adapted_twins(family, device, sizes=sizes | {"swiglu_limit": 7.0})
    ids = random_ids()
    few = cosine(qtrain.optimize(model, compute, cuda_graphs=False), dense, ids)
    monkeypatch.setattr(choice, "MANY_ROWS", 8)
    for _ in range(2):  # the second decodes straight to codes
        assert least < cosine(model, dense, ids) < few


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_generation_follows_the_dense_model(family, device):
    model, dense = adapted_twins(family, device)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ids = random_ids(2, 7)
    expected = torch.stack(dense.eval().generate(ids, do_sample=False, **options).logits)
    model = qtrain.set_phase(qtrain.optimize(model), "generate")
    assert (
        relative_error(torch.stack(model.generate(ids.to(device), do_sample=False, **options).logits), expected) < 1e-4
    )
