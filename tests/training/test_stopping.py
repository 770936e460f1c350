"""Requests to stop, as real signals, and updates that must not be saved."""

import os
import signal
from functools import partial

import pytest
import torch

from qtrain.errors import QtrainError
from qtrain.training import run, step
from qtrain.training.output import writer
from qtrain.training.strategies.base import Strategy
from qtrain.training.strategies.zero import Zero
from support.cases import slow
from support.graphs import graphs_on_the_cpu
from support.ranks import run_alone
from support.runs import adapter_bytes, metrics, names_in, sums, write_rows
from support.stops import before_call, train_after
from support.watched import rank, train_on_ranks


@pytest.fixture
def settings(tmp_path, dense_twin):
    files = {"model": tmp_path / "model", "data": write_rows(tmp_path / "data.jsonl", sums(6))}
    return files | {
        "output_dir": tmp_path / "run",
        "compute": "exact",
        "packing": False,
        "lora_dropout": 0.2,
        "max_steps": 5,
    }


def signal_at(number, name, signals):
    before_call(number, run, name, lambda: [signal.raise_signal(each) for each in signals])


def test_a_signal_saves_the_update_in_flight_and_the_run_resumes(settings, tmp_path):
    settings |= {"eval_data": settings["data"], "eval_steps": 2, "sample_tokens": 0}
    folder = settings["output_dir"]
    for prelude, status, done, name in [
        (partial(signal_at, 2, "train_step", [signal.SIGTERM, signal.SIGTERM]), 143, 2, "SIGTERM"),
        # A terminal sends the first, and then Accelerate's launcher the second.
        (partial(signal_at, 1, "train_step", [signal.SIGINT, signal.SIGTERM]), 130, 3, "SIGINT"),
        (partial(signal_at, 1, "summed_loss", [signal.SIGTERM]), 143, 4, "SIGTERM"),
        (partial(signal_at, 1, "write_state", [signal.SIGTERM]), 143, 5, "SIGTERM"),
    ]:
        ended, printed = run_alone(train_after, prelude, settings, "--resume")
        assert (ended, names_in(folder, "checkpoint-*")[-1]) == (status, f"checkpoint-{done}"), printed
        assert printed.splitlines()[-1] == (
            f"Stopped by {name} and saved at step {done} of 5. To continue: qtrain train --output_dir {folder} --resume"
        )
    assert run_alone(train_after, None, {"output_dir": folder}, "--resume")[0] == 0
    assert run_alone(train_after, None, settings | {"output_dir": tmp_path / "unbroken"})[0] == 0
    assert adapter_bytes(folder) == adapter_bytes(tmp_path / "unbroken")
    assert metrics(folder, "eval_loss") == metrics(tmp_path / "unbroken", "eval_loss")


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU], ids=str)
def test_a_hang_up_or_a_schedulers_warning_saves_too(number, settings):
    status, printed = run_alone(train_after, partial(signal_at, 2, "train_step", [number]), settings)
    assert status == 128 + number and f"Stopped by {number.name} and saved at step 2 of 5" in printed
    assert names_in(settings["output_dir"], "checkpoint-*")[-1] == "checkpoint-2"


def hang_up_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_at(1, "train_step", [signal.SIGHUP])


def test_a_run_under_nohup_goes_on(settings):
    assert run_alone(train_after, hang_up_under_nohup, settings | {"max_steps": 2})[0] == 0


def test_a_second_ctrl_c_stops_at_once_even_in_a_save(settings):
    prelude = partial(signal_at, 2, "write_state", [signal.SIGINT, signal.SIGINT])
    status, printed = run_alone(train_after, prelude, settings | {"save_steps": 1})
    assert status == 130 and "Traceback" not in printed
    assert printed.endswith("qtrain train: interrupted; --resume continues from the last checkpoint\n")
    assert names_in(settings["output_dir"], "checkpoint-*") == ["checkpoint-1"]


def lose_the_output(open_ends, signals):
    def lose():
        reader, writer = open_ends()
        os.close(reader)
        for stream in (1, 2):
            os.dup2(writer, stream)
        for number in signals:
            signal.raise_signal(number)

    before_call(2, run, "train_step", lose)


@pytest.mark.parametrize(
    ("open_ends", "signals"),
    [(os.pipe, [signal.SIGINT]), (os.openpty, [signal.SIGHUP]), (os.pipe, [])],
    ids=["Ctrl-C ends tee too", "the terminal is gone", "the pipe's reader is gone"],
)
def test_a_run_that_can_no_longer_print_saves(open_ends, signals, settings):
    settings |= {"eval_data": settings["data"], "eval_steps": 2, "sample_tokens": 0}
    assert run_alone(train_after, partial(lose_the_output, open_ends, signals), settings)[0] != 0
    assert names_in(settings["output_dir"], "checkpoint-*")[-1] == "checkpoint-2"


def signal_rank_1():
    if rank() == 1:
        signal_at(2, "train_step", [signal.SIGTERM])


@pytest.mark.parametrize("config", ["ddp", "fsdp2", slow("zero3")])
def test_all_ranks_stop_at_one_step_when_one_is_signalled(config, settings, tmp_path):
    results = train_on_ranks(config, prelude=signal_rank_1, may_fail=True, **settings)
    assert all(str(result).endswith("SystemExit: 143\n") for result in results), results
    assert ["saved at step 2 of 5" in str(result) for result in results] == [True, False]
    assert names_in(settings["output_dir"], "checkpoint-*")[-1] == "checkpoint-2"
    if config == "ddp":  # test_ranks.py resumes the others
        train_on_ranks(config, "--resume", **settings)
        train_on_ranks(config, **settings | {"output_dir": tmp_path / "unbroken"})
        assert adapter_bytes(settings["output_dir"]) == adapter_bytes(tmp_path / "unbroken")


def refuse_the_second_line_of_metrics():
    def refuse():
        raise QtrainError("cannot write metrics.jsonl")

    before_call(2, writer, "append_metrics", refuse)


def test_all_ranks_learn_that_the_first_cannot_log(settings):
    results = train_on_ranks("ddp", prelude=refuse_the_second_line_of_metrics, may_fail=True, **settings)
    assert all("cannot write metrics.jsonl" in str(result).partition("qtrain train: error:")[2] for result in results)


def spoil_rank_1s_second_gradient():
    """Its loss stays finite. A signal comes too, and asks for a save."""

    def spoil():
        for kind in (Strategy, Zero):

            def backward(self, loss_of, is_last, sound=kind.backward):
                return sound(self, lambda model: (loss := loss_of(model)) + (0 * loss).sqrt(), is_last)

            kind.backward = backward
        signal.raise_signal(signal.SIGTERM)

    if rank() == 1:
        before_call(2, run, "train_step", spoil)


@pytest.mark.parametrize("config", ["ddp", "fsdp2", slow("zero2"), "zero3"])
def test_a_gradient_that_is_not_finite_on_one_rank_is_saved_by_none(config, settings):
    results = train_on_ranks(config, prelude=spoil_rank_1s_second_gradient, may_fail=True, **settings, save_steps=1)
    assert all("error: step 2: the loss is" in str(result) and "norm nan" in str(result) for result in results), results
    assert names_in(settings["output_dir"], "checkpoint-*") == ["checkpoint-1"]


def test_a_replayed_gradient_that_is_not_finite_changes_no_weight_or_moment(train, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    seen = []

    def spoil_the_second(strategy, *rest):
        if seen:
            next(iter(strategy.trained.values())).register_hook(lambda grad: grad + torch.inf)
        try:
            return step.train_step(strategy, *rest)
        finally:
            moments = [each for state in strategy.optimizer.state.values() for each in state.values()]
            seen.append([tensor.detach().clone() for tensor in (*strategy.trained.values(), *moments)])

    monkeypatch.setattr(run, "train_step", spoil_the_second)
    with pytest.raises(SystemExit, match=r"step 2: .* norm inf"):
        train("run", max_steps=3, dtype="bfloat16")
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_weights_that_overflow_from_a_finite_gradient_are_not_saved(train, tmp_path):
    with pytest.raises(SystemExit, match="step 1: the adapter or the optimizer has overflowed"):
        train("run", learning_rate=1e39, max_steps=2, save_steps=1)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.parametrize("has_eval_data", [False, True])
def test_a_last_update_that_diverges_is_neither_saved_nor_published(has_eval_data, train, tmp_path):
    """Its own loss, gradient and weights are all finite."""
    held_out = {"eval_data": tmp_path / "data.jsonl"} if has_eval_data else {}
    with pytest.raises(SystemExit, match=r"step 1: after this last update the loss is nan, .* lower learning_rate"):
        train("run", learning_rate=1e30, max_steps=1, **held_out)
    assert names_in(tmp_path / "run", "[!.]*") == ["metrics.jsonl", "settings.yaml"]


def test_resuming_does_not_publish_a_last_update_that_diverged_as_the_run_was_stopped(settings):
    settings |= {"learning_rate": 1e30, "max_steps": 1}
    assert run_alone(train_after, partial(signal_at, 1, "train_step", [signal.SIGTERM]), settings)[0] == 143
    status, printed = run_alone(train_after, None, settings, "--resume")
    assert status == 1 and "the loss is nan" in printed and not names_in(settings["output_dir"], "adapter*")


def test_an_adapter_that_fails_only_on_held_out_data_is_not_published(train, tmp_path, monkeypatch):
    def overflow_once_trained(model, examples, batching, sound=run.summed_loss):
        fails = len(examples) == 1 and (tmp_path / "run" / "checkpoint-1").exists()
        return sound(model, examples, batching) * (torch.nan if fails else 1)

    monkeypatch.setattr(run, "summed_loss", overflow_once_trained)
    with pytest.raises(SystemExit, match="step 1: the held-out loss is nan"):
        train("run", max_steps=1, eval_data=write_rows(tmp_path / "one.jsonl", sums(1)), sample_tokens=0)
    assert names_in(tmp_path / "run", "[!.]*") == ["checkpoint-1", "metrics.jsonl", "settings.yaml"]
