import re
from functools import partial
from unittest import mock

import pytest
import torch

from qtrain.engine import autotune, engine, layer_bytes
from qtrain.engine.graphs.recording import Recording
from qtrain.fused.mix import Mix
from qtrain.training import run
from support.graphs import graphs_on_the_cpu
from support.runs import metrics, write_model
from support.trainer import with_two_layers


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("bfloat16", "float16"))]
)
@with_two_layers
def test_a_replayed_run_follows_an_eager_one(dtype, train, tmp_path, monkeypatch, capsys):
    graphs_on_the_cpu(monkeypatch.setattr)
    settings = {
        "dtype": dtype,
        "compute": "exact",
        "batch_size": 2,
        "grad_accum": 2,
        "max_steps": 6,
        "learning_rate": 1e-3,
    }
    settings |= {"eval_data": tmp_path / "data.jsonl", "eval_steps": 4, "sample_tokens": 0}
    with mock.patch.object(Recording, "_run_backward", autospec=True, side_effect=Recording._run_backward) as backward:
        replayed = train("replayed", **settings)
    assert backward.call_count >= 6
    assert "2 layers keep their activations; about" in (printed := capsys.readouterr().err)
    assert "CUDA graphs are on" in printed
    eager = train("eager", **settings, cuda_graphs=False)
    assert "CUDA graphs are off: cuda_graphs is false" in capsys.readouterr().err
    for key in ("loss", "grad_norm", "eval_loss"):
        assert metrics(replayed, key) == pytest.approx(metrics(eager, key), rel=1e-4 if dtype == "float32" else 0.03)


@pytest.mark.gpu
def test_auto_times_and_records_a_run_with_offloaded_layers(train, capsys):
    losses = metrics(train("run", compute="auto", dtype="bfloat16", gradient_checkpointing=True, max_steps=12))
    printed = capsys.readouterr().err
    assert "offloaded to host memory" in printed and "CUDA graphs are on" in printed and "times the speed" in printed
    assert losses[12] < losses[1] - 1


@pytest.mark.sampled
@pytest.mark.parametrize("is_replayed", [False, True])
@with_two_layers
def test_a_resumed_run_repeats_autos_choices(is_replayed, train, tolerance, monkeypatch, capsys):
    if is_replayed:
        graphs_on_the_cpu(monkeypatch.setattr)
    train = partial(train, compute="auto")
    monkeypatch.setattr(autotune, "TRIALS", (0, 3))
    monkeypatch.setattr(autotune, "_fastest_mix", scripted := mock.Mock())
    first, second = ((Mix("int8", frozenset({(index, "down")})), 1.0) for index in range(2))
    scripted.side_effect = [first, second] * 2
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 2.0)
    unbroken = train("unbroken", max_steps=5)
    train("broken", max_steps=2)
    assert capsys.readouterr().err.count("Compute is mixed") == 2
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 0.5)
    resumed = train("broken", "--resume", max_steps=5)

    assert re.findall(r"([^\r\n]*)ompute is", capsys.readouterr().err) == ["After 3 passes, c"]
    assert metrics(resumed) == pytest.approx(metrics(unbroken), rel=10 * tolerance, abs=0)
    (state,), (expected,) = (torch.load(out / "checkpoint-5" / "state.pt")["compute"] for out in (resumed, unbroken))
    assert state["tuner"] == expected["tuner"] and state["tuner"]["mix"] == ("int8", [(1, "down")])
    assert state["kept_channels"][1].keys() == {"qkv", "o", "gate_up", "down"}
    torch.testing.assert_close(state["kept_channels"], expected["kept_channels"])


@pytest.mark.parametrize(("least_span", "saves"), [(1, True), (200, False)])
def test_the_examples_and_not_the_packed_rows_decide_on_saving_attention(least_span, saves, train, monkeypatch):
    monkeypatch.setattr(layer_bytes, "LEAST_SPAN", least_span)
    monkeypatch.setattr(engine, "choose_plan", choose := mock.Mock(wraps=engine.choose_plan))
    train("run", max_length=256, max_steps=1)
    assert bool(choose.call_args.args[1].attention_result) == saves


def test_a_run_that_cannot_fit_stops_before_it_writes(train, tmp_path):
    with pytest.raises(SystemExit, match=r"memory_gib is 0\.0008\. Lower batch_size"):
        train("run", memory_gib=0.0008, batch_size=8)
    assert not (tmp_path / "run").exists()


def test_a_budget_holds_for_any_family(train, tmp_path):
    write_model(tmp_path / "gemma", "gemma")
    with pytest.raises(SystemExit, match="but memory_gib is 1e-06"):
        train("run", model=tmp_path / "gemma", memory_gib=1e-6)


def test_running_out_of_memory_says_what_to_lower(train, monkeypatch):
    def exhaust(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(run, "train_step", exhaust)
    with pytest.raises(SystemExit, match=r"step 1: the GPU ran out of memory.*lower batch_size"):
        train("run")
