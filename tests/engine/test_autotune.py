import re

import pytest
import torch

import qtrain
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.model_parts import language_model_of
from support.models import joined, loss_and_gradients, random_ids, trained, twins, with_adapters


@pytest.fixture
def model(device, tmp_path):
    model = with_adapters(*twins(tmp_path, device=device), lora_dropout=0.3)[0]
    for name, parameter in trained(model).items():
        if "lora_B" in name:
            parameter.data.zero_()
    return model


def compute_of(model):
    return engine_of(model).compute_setting


@pytest.mark.parametrize(
    ("speedup", "least_cosine", "choice"), [(1.5, 0.99, "int8"), (0.9, 0.99, "exact"), (1.5, 0.99999, "exact")]
)
def test_auto_prints_the_true_cosine_and_leaves_no_trace(speedup, least_cosine, choice, model, monkeypatch, capsys):
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: speedup)
    monkeypatch.setattr(autotune, "LEAST_COSINE", least_cosine)
    ids, results = random_ids(), {}
    for compute in ("exact", "int8", "auto"):
        torch.manual_seed(1)
        results[compute] = loss_and_gradients(qtrain.optimize(model, compute), input_ids=ids)
    loss_and_gradients(model, input_ids=ids)

    assert compute_of(model) == choice
    torch.testing.assert_close(results["auto"], results[choice])
    ((printed_choice, cosine),) = re.findall(r"Compute is (\w+).* is ([\d.]+),", capsys.readouterr().err)
    expected = torch.cosine_similarity(joined(results["exact"][1]), joined(results["int8"][1]), dim=0)
    assert (printed_choice, float(cosine)) == (choice, pytest.approx(float(expected), abs=1e-4))


def test_auto_waits_for_a_training_batch_with_targets(model):
    ids = random_ids().to(model.device)
    qtrain.optimize(model, "auto").eval()(input_ids=ids, labels=ids)
    model.train()(input_ids=ids)
    model(input_ids=ids, labels=torch.full_like(ids, -100))
    assert compute_of(model) == "auto"
    model(input_ids=ids, labels=ids)
    assert compute_of(model) in (("exact", "int8") if ids.is_cuda else ("exact",))


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the name that transformers 5.17 has too
@pytest.mark.parametrize("reentrant", [False, True])
def test_auto_under_transformers_checkpointing(reentrant, model, monkeypatch):
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 2.0)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss_and_gradients(qtrain.optimize(model, "auto"), input_ids=random_ids())
    assert compute_of(model) == "int8"
    assert all(layer.gradient_checkpointing for layer in language_model_of(model).model.layers)


def test_a_gradient_of_zero_proves_nothing(model, monkeypatch):
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 2.0)
    for parameter in trained(model).values():
        parameter.data.zero_()
    loss_and_gradients(qtrain.optimize(model, "auto"), input_ids=random_ids())
    assert compute_of(model) == "exact"
