import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.runs import metrics, qtrain_command, sums, write_rows
from support.tokenizer import CHATML

# Ten examples make five steps a pass.
SETTINGS = {"packing": False, "batch_size": 2, "lora_dropout": 0.2, "modules_to_save": "lm_head", "save_steps": 1}


def assert_same_run(folder, other, tolerance):
    assert metrics(folder) == pytest.approx(metrics(other), rel=tolerance, abs=0)
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == len(metrics(other))
    adapters = (load_file(run / "adapter_model.safetensors") for run in (folder, other))
    torch.testing.assert_close(*adapters, rtol=0, atol=tolerance)


@pytest.mark.parametrize("saves_that_finish", [0, 7])
def test_a_crash_while_saving_loses_only_that_checkpoint(train, saves_that_finish, tmp_path, monkeypatch, tolerance):
    settings = SETTINGS | {"max_steps": 12, "schedule": "cosine", "warmup_steps": 2}
    unbroken, saves, save = train("unbroken", **settings), iter(range(saves_that_finish)), torch.save

    def save_until_the_disk_is_full(state, path):
        if next(saves, None) is None:
            raise OSError("No space left on device")
        save(state, path)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(torch, "save", save_until_the_disk_is_full)
        train("broken", **settings)
    with (tmp_path / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')

    qtrain_command("train", "--resume", output_dir=tmp_path / "broken")
    assert_same_run(tmp_path / "broken", unbroken, tolerance)


def test_a_finished_run_can_go_further(train, tolerance):
    train("extended", **SETTINGS, max_steps=3)
    extended = train("extended", "--resume", **SETTINGS, max_steps=8)
    assert_same_run(extended, train("unbroken", **SETTINGS, max_steps=8), tolerance)


def test_runs_are_numbered_and_the_last_resumes(train, tmp_path, monkeypatch):
    config = train("first", max_steps=1) / "settings.yaml"
    monkeypatch.chdir(tmp_path)
    qtrain_command("train", config=config)
    qtrain_command("train", config=config)
    qtrain_command("train", "--resume", max_steps=2)
    assert [list(metrics(tmp_path / "runs" / name)) for name in ("run-1", "run-2")] == [[1], [1, 2]]


def test_what_would_change_or_lose_a_run_is_refused(train, tmp_path):
    folder = train("run", max_steps=2)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for bare_flags, settings, message in [
        ((), {}, "not empty; choose another, or pass --resume"),
        (["--resume"], {"seed": 1}, "seed was 0 and is now 1"),
        (["--resume"], {"max_steps": 1}, "2 updates already"),
        (["--resume"], {"data": write_rows(tmp_path / "more.jsonl", sums(11))}, "data is not what it was"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train("run", *bare_flags, **settings)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("settings.yaml", lambda data: data.replace(b"format_version: 1", b"format_version: 9"), "format version 9"),
        ("checkpoint-1/state.pt", lambda data: data[:100], "state.pt is missing or damaged"),
        ("checkpoint-1/adapter_model.safetensors", lambda data: data[:100], "cannot read the adapter"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(train, file, damage, message):
    path = train("run", max_steps=1) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SystemExit, match=message):
        train("run", "--resume", max_steps=2)


def test_resuming_never_starts_again_over_a_trained_adapter(train, tmp_path):
    folder = train("run", max_steps=1)
    with pytest.raises(SystemExit, match="is a checkpoint"):
        train("run/checkpoint-1", "--resume")
    shutil.rmtree(folder / "checkpoint-1")
    with pytest.raises(SystemExit, match="would replace its adapter"):
        train("run", "--resume")


def test_epochs_replace_a_resumed_runs_max_steps(train):
    train("run", **SETTINGS, max_steps=2)
    assert len(metrics(train("run", "--resume", epochs=1))) == 5


def test_a_template_that_prints_the_date_resumes_on_a_later_day(train, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + CHATML)
    train("run", chat_template=tmp_path / "dated.jinja", template_date="2001-02-03", max_steps=1)
    with pytest.raises(SystemExit, match="template_date was 2001-02-03"):
        train("run", "--resume", template_date="2002-02-03")
    assert len(metrics(train("run", "--resume", max_steps=2))) == 2
