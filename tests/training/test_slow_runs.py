"""Runs whose updates outlast a launcher's patience: what a stop leaves on disk, and saving by the clock."""

import itertools
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from qtrain.training import loop, run, saving
from support.cases import slow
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
        "max_steps": 4,
    }


def pretend_updates_take(seconds, patch=setattr):
    patch(loop, "time", SimpleNamespace(perf_counter=itertools.count(step=seconds).__next__))


def stay_busy(until, first):
    """Wait in C++, where Python's handlers do not run, while another thread calls `first` and looks for a path."""
    released = torch.futures.Future()

    def look():
        first()
        deadline = time.monotonic() + 20
        while not until.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        released.set_result(until.exists())

    threading.Thread(target=look).start()
    assert released.wait(), f"{until.name} was not written"


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def be_killed_in(name, number, checkpoint, seconds):
    """As by a launcher, before that call returns."""
    pretend_updates_take(seconds)
    before_call(number, run, name, lambda: (stay_busy(checkpoint, terminate), kill()))


def assert_same_run(folder, unbroken):
    assert adapter_bytes(folder) == adapter_bytes(unbroken)
    assert [metrics(folder, key) for key in ("loss", "eval_loss")] == [
        metrics(unbroken, key) for key in ("loss", "eval_loss")
    ]
    assert len({len((each / "metrics.jsonl").read_bytes().splitlines()) for each in (folder, unbroken)}) == 1


def test_a_signal_saves_the_last_whole_update_before_the_work_in_flight_ends(settings, tmp_path):
    settings |= {"eval_data": settings["data"], "eval_steps": 3, "sample_tokens": 0, "compute": "int8"}
    folder = settings["output_dir"]
    for name, number, seconds, done in [
        ("train_step", 3, 8, 2),
        ("summed_loss", 1, 0.01, 3),  # an evaluation
        ("summed_loss", 2, 0.01, 4),  # the check of the last update
    ]:
        prelude = partial(be_killed_in, name, number, folder / f"checkpoint-{done}", seconds)
        status, printed = run_alone(train_after, prelude, settings, "--resume")
        assert status == -signal.SIGKILL and (folder / f"checkpoint-{done}").exists(), printed
    assert run_alone(train_after, None, {"output_dir": folder}, "--resume")[0] == 0
    assert run_alone(train_after, None, settings | {"output_dir": tmp_path / "unbroken"})[0] == 0
    assert_same_run(folder, tmp_path / "unbroken")


def signal_rank_1_inside_the_third_pass(checkpoint, writer_pauses):
    """Only rank 1 finds its updates slow. A writer that does not pause there waits for it in a collective."""
    pause = partial(stay_busy, checkpoint, terminate if rank() == 1 else lambda: None)
    pretend_updates_take(8 if rank() == 1 else 0.01)
    if rank() == 1 or writer_pauses:
        before_call(3, run, "train_step", lambda: before_call(1, torch.nn.functional, "embedding", pause))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("config", "writer_pauses"), [("ddp", False), slow("fsdp2", True), slow("zero2", False), ("zero3", True)]
)
def test_the_writer_saves_alone_and_leaves_the_pass_unharmed(config, writer_pauses, settings):
    settings |= {"modules_to_save": "embed_tokens", "max_steps": 3}
    folder = settings["output_dir"]
    prelude = partial(signal_rank_1_inside_the_third_pass, folder / "checkpoint-2", writer_pauses)
    results = train_on_ranks(config, prelude=prelude, may_fail=True, **settings)
    assert all(str(result).endswith("SystemExit: 143\n") for result in results), results

    unbroken, losses = adapter_bytes(folder / "checkpoint-3"), metrics(folder)
    shutil.rmtree(folder / "checkpoint-3")
    train_on_ranks(config, "--resume", **settings)
    assert (adapter_bytes(folder), metrics(folder)) == (unbroken, losses)


def outlive_the_launcher(settings, ended):
    """This process is the launcher, and dies of a signal that it does not pass on."""
    os.environ["ACCELERATE_DYNAMO_BACKEND"], launcher = "NO", os.getpid()
    pipe = ended.open("w")  # which stays open until both have ended
    if os.fork():
        time.sleep(300)
    pretend_updates_take(8)
    warn = partial(os.kill, launcher, signal.SIGUSR1)
    before_call(2, run, "train_step", partial(stay_busy, settings["output_dir"] / "checkpoint-1", warn))
    with pipe:
        try:
            train_after(None, settings)
        except SystemExit as stop:
            pipe.write(str(stop.code))


def test_a_run_whose_launcher_dies_saves_and_stops(settings, tmp_path):
    os.mkfifo(ended := tmp_path / "ended")
    with ThreadPoolExecutor() as pool:
        status = pool.submit(ended.read_text)
        assert run_alone(outlive_the_launcher, settings, ended)[0] == -signal.SIGUSR1
        assert status.result() == "129"
    assert names_in(settings["output_dir"], "checkpoint-*") == ["checkpoint-1", "checkpoint-2"]


def steps_gathered(monkeypatch):
    steps, capture = [], run.capture_state
    monkeypatch.setattr(run, "capture_state", lambda *given: (steps.append(given[2]), capture(*given))[1])
    return steps


def test_quick_updates_are_copied_only_before_a_far_larger_one(train, tmp_path, monkeypatch):
    rows = [{"question": "1?", "answer": "yes " * count} for count in (1, 2, 1, 50, 1, 50)]
    steps = steps_gathered(monkeypatch)
    pretend_updates_take(1, monkeypatch.setattr)
    train("run", data=write_rows(tmp_path / "uneven.jsonl", rows), packing=False, shuffle=False, max_length=512)
    assert set(steps) == {3, 6}


def test_a_snapshot_is_a_copy_that_later_updates_leave_alone(train, monkeypatch, tmp_path):
    snapshots, snapshot = [], run.Run.snapshot
    monkeypatch.setattr(run.Run, "snapshot", lambda *given: (snapshots.append(snapshot(*given)), snapshots[-1])[1])
    folder = train("run", max_steps=2, save_steps=1)
    (late := tmp_path / "late").mkdir()
    snapshots[0].fill(late)
    for name in ("adapter_model.safetensors", "state.pt"):
        assert (late / name).read_bytes() == (folder / "checkpoint-1" / name).read_bytes()


def let_four_minutes_pass_in_each_update(patch=setattr):
    clock, step = SimpleNamespace(now=0), run.train_step

    def slow_step(*arguments):
        clock.now += 240
        return step(*arguments)

    patch(run, "train_step", slow_step)
    patch(saving, "time", SimpleNamespace(monotonic=lambda: clock.now))


@pytest.mark.parametrize(("more", "kept"), [({}, [6, 8]), ({"save_minutes": 0}, [8]), ({"save_steps": 4}, [7, 8])])
def test_a_slow_run_saves_by_the_clock(more, kept, train, monkeypatch):
    let_four_minutes_pass_in_each_update(monkeypatch.setattr)
    assert names_in(train("run", max_steps=8, **more), "checkpoint-*") == [f"checkpoint-{step}" for step in kept]


def run_rank_1s_clock_fast():
    if rank() == 1:
        let_four_minutes_pass_in_each_update()


def test_ranks_whose_clocks_differ_save_at_one_step(settings):
    train_on_ranks("fsdp2", prelude=run_rank_1s_clock_fast, **settings)
    assert names_in(settings["output_dir"], "checkpoint-*") == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_on_a_gpu_a_snapshot_holds_what_a_save_would(dtype, train, tmp_path, monkeypatch):
    """It is written while the next pass is replayed, or recorded anew after an evaluation."""
    settings = {"dtype": dtype, "lora_dropout": 0.2, "max_steps": 4, "sample_tokens": 0}
    settings |= {"eval_data": tmp_path / "data.jsonl", "eval_steps": 2}
    expected, update = {}, run.Run.update

    def signalled_in_the_third(self, step):
        if len(metrics(self.output.folder)) == 2:
            moments = [each["exp_avg"] for each in self.strategy.optimizer.state.values()]
            expected.update(moments=[each.cpu() for each in moments], generator=torch.cuda.get_rng_state())
            terminate()
            result = update(self, step)
            stay_busy(self.output.folder / "checkpoint-2", lambda: None)
            return result
        return update(self, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(run.Run, "update", signalled_in_the_third)
        train("run", **settings)
    state = torch.load(tmp_path / "run" / "checkpoint-2" / "state.pt")
    moments = [each["exp_avg"] for each in state["optimizer"]["state"].values()]
    torch.testing.assert_close(moments, expected["moments"], rtol=0, atol=0)
    assert torch.equal(state["generators"][0]["cuda"], expected["generator"])

    losses = metrics(tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoint-3")
    assert metrics(train("run", "--resume", **settings))[3] == pytest.approx(losses[3], rel=1e-3)
