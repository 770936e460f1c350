"""What the engine reports, and that it belongs to one model."""

import copy
from unittest import mock

import pytest
import torch

import qtrain
from qtrain.engine.engine import engine_of
from qtrain.fused import llama
from qtrain.layers.matmul.dequantized import Dequantized
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from qtrain.layers.matmul.per_weight import PerWeight
from support.compare import relative_error
from support.models import assert_same_gradients, loss_and_gradients, random_ids, trained, twins, with_adapters
from support.watched import round_nothing

GROUPS = ("qkv", "o", "gate_up", "down")


@pytest.fixture
def models(tmp_path):
    return with_adapters(*twins(tmp_path))


def first_layers_matmuls(model):
    matmuls = engine_of(model).report().matmuls
    return [matmuls.get(f"layers.0.{group}") for group in GROUPS]


def test_only_an_optimized_model_has_an_engine_and_keeps_it(models):
    model, _ = models
    assert engine_of(model) is None
    engine = engine_of(qtrain.optimize(model))
    assert engine_of(qtrain.optimize(model, "int8")) is engine and engine.compute == "int8"
    assert not engine.report().unfused and "layers.1.mlp" in engine.report().fused


def test_a_copy_has_an_engine_of_its_own(models):
    model, dense = models
    twin, ids = copy.deepcopy(qtrain.optimize(model)), random_ids()
    qtrain.optimize(model, "int8")
    assert engine_of(twin).model is twin.get_base_model()
    assert_same_gradients(loss_and_gradients(twin, input_ids=ids), loss_and_gradients(dense, input_ids=ids))
    assert not engine_of(model).report().matmuls


def test_the_report_names_each_unfused_part_with_its_reason(models):
    model, dense = models
    layer, ids = qtrain.optimize(model).get_base_model().model.layers[0], random_ids()
    layer.self_attn.k_proj.register_forward_hook(lambda *_: None)
    layer.mlp.down_proj.base_layer.register_forward_hook(lambda *_: None)
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))

    report = engine_of(model).report()
    assert set(report.unfused) == {"layers.0.self_attn.k_proj", "layers.0.mlp", "layers.0.mlp.down_proj"}
    assert report.unfused["layers.0.mlp"] == "QuantLinear with hooks or a forward of its own"
    assert "layers.0.self_attn.o_proj" in report.fused
    groups = {name.removeprefix("layers.0.") for name in report.matmuls if name.startswith("layers.0.")}
    assert groups == {"qkv", "o", "gate_up"}


def test_the_report_covers_the_last_norm_and_the_loss(models):
    model = qtrain.optimize(models[0]).get_base_model()
    model.model.norm.requires_grad_()
    model.lm_head.register_forward_hook(lambda *_: None)
    report = engine_of(model).report()
    assert report.unfused == {"norm": "trained norms", "loss": "Linear with hooks or a forward of its own in the head"}
    assert report.is_all_llama


@pytest.mark.parametrize("compute", ["exact", "int8"])
def test_a_hook_may_detach_attention(compute, models, monkeypatch):
    round_nothing(monkeypatch.setitem)
    ids, gradients = random_ids(), []
    for model in (qtrain.optimize(models[0], compute), models[1]):
        model.get_base_model().model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, __, out: out.detach())
        loss = model(input_ids=ids, labels=ids).loss
        parts = torch.autograd.grad(loss, list(trained(model).values()), materialize_grads=True)
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert relative_error(*gradients) < 2e-5


@pytest.mark.parametrize("use_cache", [False, True])
def test_llamas_layers_run_whole_unless_a_prompt_fills_a_cache(use_cache, models, monkeypatch):
    model = qtrain.optimize(models[0]).eval()
    monkeypatch.setattr(llama, "run_layer", whole := mock.Mock(wraps=llama.run_layer))
    model(random_ids(), use_cache=use_cache)
    assert whole.call_count == (0 if use_cache else 2) and first_layers_matmuls(model) == [Dequantized] * 4


@pytest.mark.parametrize(
    ("compute", "backend", "shape", "expected"),
    [
        ("exact", "auto", (2, 16), Dequantized),
        ("exact", "auto", (1, 31), PerWeight),
        ("exact", "auto", (40, 1), PerWeight),
        ("exact", "stream", (2, 16), Dequantized),
        ("exact", "fused", (2, 16), PerWeight),
        ("int8", "auto", (1, 5), Rotated8Bit),
    ],
)
def test_the_matmul_follows_the_mode_the_back_end_and_the_rows(compute, backend, shape, expected, models):
    model, dense = models
    ids = random_ids(*shape)
    logits = qtrain.set_phase(qtrain.optimize(model, compute), "train", backend=backend)(ids).logits
    assert first_layers_matmuls(model) == [expected] * 4
    torch.testing.assert_close(logits, dense(ids).logits, atol=1e-4 if compute == "exact" else 0.5, rtol=0)


@pytest.mark.filterwarnings("ignore:Layers on the back end torch")
@pytest.mark.parametrize(("alone", "index"), [("up_proj", 2), ("down_proj", 3)])
def test_an_mlp_may_multiply_half_in_8_bits(alone, index, models, monkeypatch):
    round_nothing(monkeypatch.setitem)
    (model, dense), ids = models, random_ids()
    qtrain.set_phase(qtrain.optimize(model, "int8"), "train", backend={alone: "torch"})
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))
    assert first_layers_matmuls(model) == [PerWeight if place == index else Rotated8Bit for place in range(4)]
