import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.runs import metrics, qtrain_command, sums, write_model, write_rows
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


def test_the_same_command_resumes_a_run_that_never_made_its_folder(dense_twin, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    qtrain_command("train", "--resume", model="model", data=write_rows(tmp_path / "data.jsonl", sums(2)))
    assert "starting from step 0" in capsys.readouterr().err and list(metrics(tmp_path / "runs" / "run-1")) == [1]


@pytest.mark.parametrize("more", [{}, {"output_dir": "rnu"}, {"output_dir": "rnu", "max_steps": 2, "model": "model"}])
def test_resuming_a_run_that_is_not_there_never_starts_the_bundled_task(more, dense_twin, hub, tmp_path, monkeypatch):
    """The Hub is empty, so a run that did start would fail in other words, or leave a folder."""
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"(rnu|run-1) holds no run to resume; check output_dir"):
        qtrain_command("train", "--resume", **more)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_any_setting_may_change_before_the_first_checkpoint(train):
    with pytest.raises(SystemExit, match="lower learning_rate"):
        train("run", learning_rate=1e39, max_steps=1)
    assert list(metrics(train("run", "--resume", learning_rate=0.5), "learning_rate").values())[-1] == 0.5


def test_a_folder_from_before_the_optional_fields_resumes(train, tolerance, capsys):
    folder = train("run", **SETTINGS, max_steps=2)
    (folder / ".published.json").unlink()
    (folder / "loss.png").unlink()
    for place in (folder, folder / "checkpoint-2"):
        (place / "README.md").write_text("PEFT's form")
    state = torch.load(folder / "checkpoint-2" / "state.pt")
    torch.save(
        {key: state[key] for key in state.keys() - {"files", "peak_bytes"}}, folder / "checkpoint-2" / "state.pt"
    )
    write_rows(folder / "metrics.jsonl", [{"step": step, "loss": loss} for step, loss in metrics(folder).items()])

    qtrain_command("train", "--resume", output_dir=folder, max_steps=5)
    assert "for the 3 steps with counts" in capsys.readouterr().out and not list(folder.glob("*edited*"))
    assert_same_run(folder, train("unbroken", **SETTINGS, max_steps=5), tolerance)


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


def test_epochs_replace_max_steps_from_any_earlier_source(train, tmp_path):
    recorded = train("run", **SETTINGS, max_steps=2) / "settings.yaml"
    assert len(metrics(train("other", config=recorded, epochs=1))) == 5
    (tmp_path / "longer.yaml").write_text("epochs: 1")
    assert len(metrics(train("run", "--resume", config=tmp_path / "longer.yaml"))) == 5


def test_the_base_may_move_but_not_change(train, layers, tmp_path):
    train("run", max_steps=1)
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert len(metrics(train("run", "--resume", model=moved, max_steps=2))) == 2
    write_model(moved, initializer_range=0.05, num_hidden_layers=layers)
    with pytest.raises(SystemExit, match="is not its base: its weights are others"):
        train("run", "--resume", model=moved, max_steps=3)


def test_a_run_goes_on_with_other_data_only_when_asked_each_time(train, tmp_path):
    more = write_rows(tmp_path / "more.jsonl", sums(11))
    train("run", max_steps=1)
    assert len(metrics(train("run", "--resume", "--allow_other_data", data=more, max_steps=2))) == 2
    with pytest.raises(SystemExit, match="pass --allow_other_data"):
        train("run", "--resume", max_steps=3)


def test_comments_in_the_settings_outlive_a_change_of_them(train):
    folder = train("run", max_steps=1)
    train("run", "--resume", max_steps=2)
    (folder / "settings.yaml").write_bytes(noted := (folder / "settings.yaml").read_bytes() + b"# my notes\n")
    train("run", "--resume", max_steps=3)
    assert [path.read_bytes() for path in folder.glob("settings.edited-*")] == [noted]


def test_a_folder_with_copied_settings_keeps_its_own_metrics(train, tmp_path):
    (project := tmp_path / "project").mkdir()
    shutil.copy(train("run", max_steps=1) / "settings.yaml", project)
    (project / "metrics.jsonl").write_text(own := '{"step": 1, "accuracy": 0.5}\n')
    assert len(metrics(train("project", "--resume"))) == 1
    assert (project / "metrics.earlier-1.jsonl").read_text() == own


def test_nothing_is_written_where_it_would_be_deleted_or_would_delete(train, tmp_path):
    folder = train("run", max_steps=1)
    with pytest.raises(SystemExit, match="is a checkpoint, which its run deletes"):
        qtrain_command("merge", adapter=folder, output_dir=folder / "checkpoint-1" / "merged")
    (notes := tmp_path / "out.partial" / "notes.txt").parent.mkdir()
    notes.touch()
    with pytest.raises(SystemExit, match=r"out\.partial is in the way"):
        qtrain_command("merge", adapter=folder, output_dir=tmp_path / "out")
    assert notes.exists()
