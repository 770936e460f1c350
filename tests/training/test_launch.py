"""Launches that cannot work, and ranks that fail."""

import json
import logging
import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from qtrain.engine import memory_plan
from qtrain.training import run
from support.cases import slow
from support.processes import ROOT, environment
from support.ranks import CONFIGS, RankFailed, free_port
from support.runs import flags, metrics, sums, write_model, write_rows
from support.trainer import with_two_layers
from support.watched import rank, train_on_ranks


@pytest.fixture
def settings(tmp_path, dense_twin):
    files = {"model": tmp_path / "model", "data": write_rows(tmp_path / "data.jsonl", sums(10))}
    return files | {"output_dir": tmp_path / "run", "lora_rank": 4, "packing": False, "save_steps": 1}


def by_rank(*values):
    return partial(_own, values)


def _own(values):
    return values[rank()]


def assert_all_refuse(results, message):
    for result in results:
        assert isinstance(result, RankFailed) and message in str(result).partition("qtrain train: error:")[2], result


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ("ddp", {"sequence_parallel": 3}, "does not divide the number of processes, 2"),
        ("ddp", {"launch": ("--use_parallelism_config", "--use_fsdp", "--fsdp_version=2")}, "--sequence_parallel"),
        ("ddp", {"sp_codec": by_rank("fp8", "int8")}, "sp_codec is fp8 on rank 0 but int8 on rank 1"),
        ("fsdp2", {"launch": ("--fsdp_version=1",)}, "set fsdp_version to 2"),
        ("fsdp2", {"launch": ("--fsdp_offload_params=true",)}, "set fsdp_offload_params to false"),
        ("fsdp2", {"launch": ("--fsdp_activation_checkpointing=true",)}, "pass --gradient_checkpointing"),
        ("zero3", {"launch": ("--offload_param_device=cpu",)}, "offload_param to none"),
        ("zero3", {"launch": ("--zero_stage=0",)}, "the ZeRO stage is 0"),
        ("zero3", {"memory_gib": by_rank(10, 0.0001)}, "Lower"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_on_every_rank(config, changes, message, settings):
    assert_all_refuse(train_on_ranks(config, may_fail=True, **settings | changes), message)
    assert not settings["output_dir"].exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"zero_optimization": {"stage": 3,}}', "line 1 column 35"),
        ('{"zero_optimization": {"stage": "3"}}', "the ZeRO stage is '3'; choose the number"),
        ('{"zero_optimization": {"stage": 3, "overlap_com": true}}', "overlap_com"),
        ('{"zero_optimization": {"stage": 3, "zero_quantized_weights": true}}', "would round packed weights"),
    ],
)
def test_a_deepspeed_file_at_fault_is_named(text, message, settings, tmp_path):
    (tmp_path / "zero.json").write_text(text)
    variables = {"ACCELERATE_DEEPSPEED_CONFIG_FILE": tmp_path / "zero.json", "ACCELERATE_CONFIG_DS_FIELDS": ""}
    assert_all_refuse(train_on_ranks("zero3", variables=variables, may_fail=True, **settings), message)


def test_a_fault_on_one_machine_stops_them_all(settings, tmp_path):
    write_model(tmp_path / "gemma", "gemma", attention_dropout=0.1)
    train_on_ranks("ddp", **settings, max_steps=1)
    data, fresh = settings["data"], {"output_dir": tmp_path / "new"}
    for changes, message in [
        (fresh | {"model": tmp_path / "gemma", "sequence_parallel": 2}, "because of attention dropout"),
        (fresh | {"data": by_rank(data, tmp_path / "absent.jsonl")}, "absent.jsonl: there is no such file"),
        (fresh | {"data": by_rank(data, write_rows(tmp_path / "more.jsonl", sums(11)))}, "fingerprint of data"),
        ({"output_dir": by_rank(tmp_path / "new", tmp_path / "run")}, "exists and is not empty"),
        ({"resume": True, "output_dir": by_rank(tmp_path / "run", tmp_path / "gemma")}, "exists and is not empty"),
        (fresh | {"trackers": by_rank("[]", "abacus")}, "trackers names abacus"),
        ({"resume": True, "output_dir": by_rank(tmp_path / "run", tmp_path / "new")}, "needs the run's folder"),
    ]:
        assert_all_refuse(train_on_ranks("ddp", may_fail=True, **settings | changes), message)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("variable", ["ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"])
def test_sharding_needs_a_launcher(train, variable, monkeypatch):
    monkeypatch.setenv(variable, "true")
    with pytest.raises(SystemExit, match="started by accelerate launch"):
        train("run")


def leave_rank_1_little_memory():
    def note_the_plan(plan, model, apply=memory_plan.MemoryPlan.apply):
        assert plan.recomputed == 2, plan
        apply(plan, model)

    # The two layers' activations would be kept, but for the rank that has no room for them.
    def peak(plan, estimate):
        return 2**20 + plan.kept * 2**30

    memory_plan.MemoryPlan.apply, memory_plan.MemoryPlan.peak = note_the_plan, peak
    memory_plan.room_on_host = lambda: [2**40, 2**29][rank()]


@with_two_layers
def test_ranks_with_unequal_memory_recompute_alike(settings):
    train_on_ranks("ddp", prelude=leave_rank_1_little_memory, **settings, sequence_parallel=2, max_steps=2)
    assert len(metrics(settings["output_dir"])) == 2


def die_while_saving(victim):
    """At the third checkpoint: rank 0 with its files half written, any other as the ranks gather the state."""
    name = "write_settings" if victim == 0 else "capture_state"
    function, calls = getattr(run, name), iter(range(2))

    def or_die(*arguments, **options):
        if rank() == victim and next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)

    setattr(run, name, or_die)


@pytest.mark.sampled
@pytest.mark.parametrize(("config", "victim"), [("ddp", 0), ("fsdp2", 1), slow("zero3", 1)])
def test_when_a_rank_dies_the_other_fails_and_the_run_resumes(config, victim, settings, train):
    """No launcher is here to stop the survivor, as none is on another machine."""
    results = train_on_ranks(config, prelude=partial(die_while_saving, victim), may_fail=True, **settings)
    assert str(results[victim]) == "exit status -9" and "Connection" in str(results[1 - victim])
    assert max(path.name for path in settings["output_dir"].glob("checkpoint-?")) == "checkpoint-2"
    train_on_ranks(config, "--resume", **settings)
    one = train(
        "one",
        **{name: value for name, value in settings.items() if name != "output_dir"},
        batch_size=2,
        learning_rate=2e-4,
    )
    assert metrics(settings["output_dir"]) == pytest.approx(metrics(one), rel=1e-4)


def assert_only_the_first_machine_reports(logs):
    for line in (
        "2 x cpu under FSDP2, rows split 2 ways in fp8",
        "graphs are off: they need a GPU",
        "the codec fp8 saved",
    ):
        assert line in logs[0] and line not in logs[1]


def log_into(folder):
    logging.getLogger("qtrain").addHandler(logging.FileHandler(folder / f"{rank()}.log"))


def test_the_multi_node_examples_settings_train(settings, tmp_path):
    launch, prelude = ("--num_processes=2", "--main_process_ip=127.0.0.1"), partial(log_into, tmp_path)
    settings |= {"sequence_parallel": 2, "max_steps": 2}
    train_on_ranks(
        "multi_node", launch=launch, prelude=prelude, variables={"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}, **settings
    )
    assert_only_the_first_machine_reports([(tmp_path / f"{number}.log").read_text() for number in "01"])


@pytest.mark.slow
def test_the_multi_node_example_runs_as_two_machines(settings):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", CONFIGS / "multi_node.yaml"]
    launcher += flags(num_processes=2, main_process_ip="127.0.0.1", main_process_port=free_port())
    recipe = [ROOT / "recipes" / "qlora.py", *flags(**settings, sequence_parallel=2, max_steps=2)]
    options = {
        "env": environment(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo"),
        "stderr": subprocess.PIPE,
        "text": True,
    }
    machines = [subprocess.Popen([*launcher, "--machine_rank", number, *recipe], **options) for number in "01"]
    try:
        logs = [machine.communicate(timeout=300)[1] for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    assert [machine.returncode for machine in machines] == [0, 0], logs
    assert_only_the_first_machine_reports(logs)
    assert json.loads((settings["output_dir"] / "adapter_config.json").read_text())["r"] == 4
