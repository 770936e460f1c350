"""A run's files, damaged or edited: each gives an error that names it, or the right result."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

import qtrain
from qtrain.training.adapter_files import load_adapter
from support.runs import metrics, qtrain_command


@pytest.fixture
def folder(train):
    return train("run", max_steps=2, save_steps=1, packing=False)


def resume(folder):
    qtrain_command("train", "--resume", output_dir=folder)


def assert_refused(folder, name, damage, message):
    sound = (folder / name).read_bytes()
    (folder / name).write_bytes(damage(sound))
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(SystemExit, match=rf"^[^\n]*{message}[^\n]*$"):
        resume(folder)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
    (folder / name).write_bytes(sound)


def replacing(old, new):
    return lambda content: content.replace(old.encode(), new.encode())


def flip_a_bit(content):
    """Of the values of a tensor, where no reader would notice."""
    position = content.find(b"data/8") + 200 if content.startswith(b"PK") else len(content) - 9
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


def test_a_damaged_file_is_named_and_nothing_changes(folder):
    for name, damage, message in [
        ("settings.yaml", replacing("format_version: 1", "format_version: 9"), "format version 9"),
        ("settings.yaml", lambda content: b"", "settings.yaml has no format_version"),
        ("settings.yaml", lambda content: bytes(len(content)), "settings.yaml is not valid YAML"),
        ("settings.yaml", replacing("seed:", "sead:"), "sead is no setting"),
        ("settings.yaml", replacing("seed: 0", "seed: x"), "settings.yaml: seed is x"),
        ("settings.yaml", replacing("lora_alpha: 32", "lora_alpha: 8"), "lora_alpha was 32 and is now 8"),
        ("checkpoint-2/settings.yaml", replacing("seed:", "sead:"), "sead is no setting"),
        ("checkpoint-2/state.pt", lambda content: content[:100], "state.pt is missing or damaged"),
        ("checkpoint-2/state.pt", flip_a_bit, "state.pt is missing or damaged; remove checkpoint-2"),
        ("checkpoint-2/adapter_model.safetensors", flip_a_bit, "safetensors is missing or damaged"),
        ("checkpoint-2/adapter_config.json", replacing(": 32", ": 8"), "adapter_config.json is missing or damaged"),
        ("metrics.jsonl", replacing('"format_version": 1', '"format_version": 9'), "jsonl has format version 9"),
    ]:
        assert_refused(folder, name, damage, message)
    expected = metrics(folder)
    shutil.rmtree(folder / "checkpoint-2")  # as the message says
    resume(folder)
    assert metrics(folder) == pytest.approx(expected, rel=1e-3)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_state_of_another_shape_is_refused_and_no_pickle_runs(folder, tmp_path):
    state = torch.load(folder / "checkpoint-2" / "state.pt")
    short = {0: state["optimizer"]["state"][0] | {"exp_avg": torch.zeros(1)}}
    for changed in [
        [1],
        {"format_version": 1},
        state | {"step": 1},
        state | {"generators": [{"cpu": torch.zeros(3)}]},
        state | {"optimizer": state["optimizer"] | {"state": short}},
        state | {"optimizer": state["optimizer"] | {"param_groups": []}},
        state | {"data": Touches(tmp_path / "ran")},
    ]:
        torch.save(changed, tmp_path / "state.pt")
        assert_refused(folder, "checkpoint-2/state.pt", lambda _: (tmp_path / "state.pt").read_bytes(), "is missing or")

    (folder / "adapter_model.safetensors").unlink()
    torch.save({"weight": Touches(tmp_path / "ran")}, folder / "adapter_model.bin")
    with pytest.raises(SystemExit, match=r"holds more than tensors$"):
        qtrain_command("generate", adapter=folder, prompt="Hello")
    assert not (tmp_path / "ran").exists()


def test_lines_that_the_settings_have_lost_come_from_the_checkpoint(folder):
    sound = (folder / "settings.yaml").read_text()
    (folder / "settings.yaml").write_text(sound.partition("lora_rank")[0])
    resume(folder)
    assert (folder / "settings.yaml").read_text() == sound


def test_damaged_metrics_are_kept_aside_and_the_sound_lines_stay(folder, capsys):
    expected, (first, second) = metrics(folder), (folder / "metrics.jsonl").read_bytes().splitlines()
    noise = [bytes(40), b"\xff\xfe", b"[1]", b'{"loss": 1}', b'{"step": 1, "loss": "low"}', b"[" * 10**5]
    damaged = b"\r\n".join([b"\xef\xbb\xbf" + first, *noise, b"", second, b'{"step": 3, "lo'])
    (folder / "metrics.jsonl").write_bytes(damaged)
    resume(folder)
    assert metrics(folder) == expected and (folder / "metrics.damaged-1.jsonl").read_bytes() == damaged
    assert "left out line 2" in capsys.readouterr().err


def test_a_mutated_adapter_config_is_refused_or_changes_nothing(folder, tmp_path):
    def logits():
        with torch.no_grad():
            model = load_adapter(qtrain.load(tmp_path / "model", device="cpu"), str(folder))
            return model(torch.arange(5)[None]).logits

    path, rng, expected = folder / "adapter_config.json", random.Random(0), logits()
    sound = json.loads(path.read_text())
    changes = [{"r": 10**9}, {"lora_alpha": None}, {"lora_alpha": torch.nan}, {"use_rslora": "false"}, {"bias": 1}]
    changes += [{"base_model_name_or_path": 1}, {"megatron_config": {"a": 1}}, {"peft_type": "x"}]
    names = ["r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "rank_pattern", "alpha_pattern"]
    names += ["bias", "use_dora", "init_lora_weights", "layers_to_transform", "layer_replication", "task_type"]
    changes += [{rng.choice(names): rng.choice([None, "x", -1, [[]], {"a": "b"}])} for _ in range(30)]
    for change in changes:
        path.write_text(json.dumps(sound | change))
        try:
            result = logits()
        except qtrain.QtrainError as error:
            assert str(folder) in str(error) and "\n" not in str(error), change
        else:
            assert change not in changes[:8] and torch.equal(result, expected), change


def test_an_adapter_with_no_record_points_out_a_base_of_another_name(folder, tmp_path, capsys):
    (folder / "qtrain.json").unlink()
    qtrain_command("generate", adapter=folder, prompt="Hello", max_new_tokens=1)
    assert "was trained on" not in capsys.readouterr().err
    other = shutil.copytree(tmp_path / "model", tmp_path / "other")
    qtrain_command("generate", adapter=folder, model=other, prompt="Hello", max_new_tokens=1)
    assert f"was trained on {tmp_path / 'model'}" in capsys.readouterr().err
