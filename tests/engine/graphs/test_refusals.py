"""What a graph cannot hold runs as Python."""

import logging
from unittest import mock

import peft
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import qtrain
from qtrain.training.planning import set_checkpointing
from support.compare import relative_error
from support.models import (
    assert_same_gradients,
    loss_and_gradients,
    tiny_model,
)
from support.replays import DEVICE, batch, learned, plain, unreplayed, warm


@pytest.mark.parametrize(
    "watcher",
    [lambda: FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu],
    ids=["counter", "offloader"],
)
@pytest.mark.filterwarnings("ignore:This training call holds all its logits")
def test_what_watches_operations_sees_them(watcher, build, replayed):
    model = warm(build()[0])
    with watcher():
        plain(model, batch(20, 9))
    assert replayed.call_count == 1


@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_other_dropout_is_replayed_unless_it_must_be_repeated(replayed, caplog):
    model = peft.get_peft_model(tiny_model("gpt2", resid_pdrop=0.3), peft.LoraConfig(fan_in_fan_out=True))
    model = qtrain.optimize(model.to(DEVICE)).train()
    assert relative_error(*(learned(each, plain) for each in (unreplayed(model), model))) < 1e-4
    set_checkpointing(model, True)
    with caplog.at_level(logging.INFO, "qtrain"):
        learned(model, plain)
    assert replayed.call_count == 3 and caplog.text.count("can repeat only LoRA's dropout") == 1


def test_code_that_waits_for_the_device_runs_as_python(build, replayed, caplog, monkeypatch):
    model, dense = build()
    to_float = torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda x: (x.sum().item(), to_float(x))[1])
    with caplog.at_level(logging.INFO, "qtrain"):
        for _ in range(3):
            inputs = batch(20, 9)
            assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), 1e-4)
    assert not replayed.called and caplog.text.count("waits for the GPU") == 1
    assert torch.rand(2, device=DEVICE).isfinite().all()


@pytest.mark.gpu
def test_layerdrop_runs_as_python(replayed, caplog):
    model = tiny_model("biogpt", layerdrop=1e-6, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = qtrain.optimize(peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"])).to(DEVICE)).train()
    with caplog.at_level(logging.DEBUG, "qtrain"):
        learned(model, plain)
    assert not replayed.called and "on the host" in caplog.text


def test_a_copy_from_the_host_runs_as_python(build, replayed):
    model, _ = build(trainable_token_indices=[5, 7])
    assert learned(model, plain).isfinite().all() and not replayed.called


def test_a_failed_recording_leaves_the_pass_to_python(build, replayed, caplog, monkeypatch):
    model, dense = build()
    monkeypatch.setattr(torch.autograd, "grad", mock.Mock(side_effect=RuntimeError("no such kernel")))
    for _ in range(3):
        inputs = batch(20, 9)
        assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), 1e-4)
    assert not replayed.called and caplog.text.count("no such kernel") == 1
