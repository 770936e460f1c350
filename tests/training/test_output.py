"""A run's folder under a full disk, a crash between any two writes, and a second writer."""

import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedTokenizerBase

from qtrain import durable
from qtrain.export import shards
from qtrain.training import run
from qtrain.training.output import writer
from support.runs import adapter_bytes, metrics, names_in, qtrain_command
from support.trainer import with_two_layers

SETTINGS = {"packing": False, "lora_dropout": 0.2, "save_steps": 1, "max_steps": 3}


def limit_files(monkeypatch, owner, name, size, spared=0):
    """While that function runs, the system refuses to let any file outgrow `size`."""
    function, calls, limits = getattr(owner, name), iter(range(spared)), resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(*arguments, **options):
        if next(calls, None) is None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            return function(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(owner, name, limited)


@with_two_layers
def test_a_full_disk_under_any_writer_is_one_line_and_the_run_resumes(train, tmp_path, monkeypatch, tolerance):
    for *limit, file, checkpoints in [
        (writer, "write_settings", 100, "settings.yaml", []),
        (run, "save_adapter", 20_000, 1, "checkpoint-2", [1]),  # safetensors
        (PreTrainedTokenizerBase, "save_pretrained", 2000, "checkpoint-2", [1]),
        (torch, "save", 20_000, "checkpoint-2", [1]),
        (writer, "append_metrics", 250, "metrics.jsonl", [1]),
        (shutil, "copyfile", 20_000, "adapter_model.safetensors", [2, 3]),
        (writer, "publish", 5000, "loss.png", [2, 3]),
    ]:
        message = rf"^qtrain train: error: cannot write \S*/run/{file}: File too large. Make room on its disk$"
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=message):
            limit_files(patch, *limit)
            train("run", "--resume", **SETTINGS)
        assert names_in(tmp_path / "run", "checkpoint-*") == [f"checkpoint-{step}" for step in checkpoints]
        assert not names_in(tmp_path / "run", "*.partial")
    folder, unbroken = train("run", "--resume", **SETTINGS), train("unbroken", **SETTINGS)
    assert metrics(folder) == pytest.approx(metrics(unbroken), rel=tolerance, abs=0)
    assert names_in(folder) == names_in(unbroken) and (tolerance or adapter_bytes(folder) == adapter_bytes(unbroken))

    limit_files(monkeypatch, shards, "save_file", 20_000)
    with pytest.raises(SystemExit, match=r"cannot write \S*merged: File too large"):
        qtrain_command("merge", adapter=folder, output_dir=tmp_path / "merged")
    assert not names_in(tmp_path, "merged*")


def test_after_every_change_to_the_folder_what_has_a_name_is_whole(train, tmp_path, monkeypatch):
    folder, listings, adapters = tmp_path / "run", set(), set()

    def looking_after(change):
        def changed(*arguments, **options):
            change(*arguments, **options)
            listings.update(tuple(names_in(checkpoint)) for checkpoint in folder.glob("checkpoint-?"))
            if (folder / "adapter_config.json").exists():
                adapters.add((adapter_bytes(folder), (folder / "tokenizer.json").read_bytes()))

        return changed

    for name in ("replace", "rename", "unlink", "rmdir", "mkdir"):
        monkeypatch.setattr(os, name, looking_after(getattr(os, name)))
    train("run", **SETTINGS)
    assert listings == {tuple(names_in(folder / "checkpoint-3"))} and len(adapters) == 1


def test_everything_is_synced_before_it_takes_its_name_and_its_folder_after(train, tmp_path, monkeypatch):
    synced, renamed, fsync, replace = [], [], os.fsync, os.replace

    def noted_replace(source, target):
        if Path(target).is_relative_to(tmp_path):  # Triton's cache renames files too
            assert {path.stat().st_ino for path in (source, *source.rglob("*"))} <= set(synced), source
            renamed.append((target.name, target.parent.stat().st_ino, len(synced)))
        replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda file: (synced.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "replace", noted_replace)
    folder = train("run", max_steps=1)
    assert {name for name, _, _ in renamed} == set(names_in(folder)) - {durable.LOCK_FILE}
    assert all(synced[position] == parent for _, parent, position in renamed)
    assert folder.parent.stat().st_ino in synced


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_folder_has_one_writer(train, flags, tmp_path):
    if flags:
        train("run", max_steps=1)
    with durable.locked(tmp_path / "run"), pytest.raises(SystemExit, match="another process is writing"):
        train("run", *flags, max_steps=2)
    assert names_in(tmp_path / "run", "checkpoint-*") == ["checkpoint-1"] * len(flags)


def test_a_folder_that_was_taken_while_the_model_loaded_is_left_alone(dense_twin, tmp_path, monkeypatch):
    def prepare_as_another_starts(*arguments, prepare=run.prepare):
        (taken := Path("runs", f"run-{len(names_in(Path('runs'))) + 1}")).mkdir(parents=True)
        (taken / "settings.yaml").write_text("theirs")
        return prepare(*arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "prepare", prepare_as_another_starts)
    with pytest.raises(SystemExit, match="exists and is not empty"):
        qtrain_command("train", model="model", output_dir="runs/run-1")
    qtrain_command("train", model="model", max_steps=1, sample_tokens=0)
    assert [Path(f"runs/run-{number}/settings.yaml").read_text() for number in (1, 2)] == ["theirs"] * 2
    assert list(metrics(Path("runs/run-3"))) == [1]


@pytest.mark.parametrize(
    ("name", "message"),
    [("data.jsonl", "is a file; name a new"), ("data.jsonl/run", "data.jsonl, which is a file"), ("a/b", "read-only")],
)
def test_a_place_that_cannot_be_written_is_refused_before_the_model_is_read(train, name, message, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # permissions would not stop root
    with pytest.raises(SystemExit, match=message):
        train(name, model="./absent")
