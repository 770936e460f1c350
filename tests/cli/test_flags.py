import io

import numpy as np
import pytest
import torch

from qtrain import QtrainError
from qtrain.cli import main
from qtrain.cli.flags import parse_settings
from qtrain.settings import GenerateSettings, TrainSettings


def parsed(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "run.yaml").write_text(text, encoding)
    return parse_settings("train", TrainSettings, [*flags, "--config", str(tmp_path / "run.yaml")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_editors_save_it(encoding, tmp_path):
    text = "# é\r\ndata: données.csv\r\nlearning_rate: 1e-3\r\nseed: 1\r\n"
    settings = parsed(tmp_path, text, "--seed", "2", encoding=encoding)
    assert (settings.data, settings.learning_rate, settings.seed) == ("données.csv", 0.001, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("schedule:", "schedule has no value"),
        ("schedule: steep", "schedule is steep, but must be one of constant, linear, cosine$"),
        ("shedule: cosine", "run.yaml: shedule is no setting; did you mean schedule"),
        ("batch_size: 1.5", "batch_size is 1.5, but must be a whole number"),
        ("max_steps: many", "max_steps is many, but must be a whole number"),
        (f"max_steps: {10**30}", "must be at most"),
        ("output_dir: 2024", "in YAML, quote it"),
        ("data: 2024", "^data is 2024, but must be text; in YAML, quote it$"),
        ("columns: {question: 1}", "^columns is .*, but must be text; in YAML, quote it$"),
        ("output_dir: ~no-such-user/run", "your own home is ~/"),
        ("seed: 1\nseed: 2", "sets seed more than once"),
        ("seed: 1\n\tepochs: 2", "line 2: found a tab"),
        ("template_date: 2025-13-01", "month must be"),
        ("seed: " + "[" * 5000, "not valid YAML"),
        ("seed 1", "name: value"),
        ("seed: [", "not valid YAML"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_config_file_is_refused(text, message, tmp_path):
    with pytest.raises(QtrainError, match=message):
        parsed(tmp_path, text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--schedule steep", "schedule is steep, but must be one of constant, linear, cosine"),
        ("--schedule=", "schedule is empty, but must be one of constant, linear, cosine"),
        ("--batch_size 1.5", "batch_size is 1.5, but must be a whole number, such as 1000"),
        ("--max_steps many", "max_steps is many, but must be a whole number, such as 1000"),
        ("--max_steps=", "max_steps is empty, but must be a whole number, such as 1000"),
        ("--learning_rate 0,1", "learning_rate is 0,1, but must be a number, such as 0.0002 or 2e-4"),
        ("--packing maybe", "packing is maybe, but must be true or false"),
        ("--data_weights 1,x", "data_weights is x, but must be a list of numbers, such as 1,0.5"),
        ("--data_weights x --data_weights 1", "data_weights is x, but must be a list of numbers, such as 1,0.5"),
    ],
)
def test_a_bad_flag_is_refused_in_plain_words(flags, message):
    with pytest.raises(QtrainError) as refusal:
        parse_settings("train", TrainSettings, flags.split())
    assert str(refusal.value) == message


@pytest.mark.parametrize(
    "text", ["q_proj,v_proj", "[q_proj, v_proj]", "\n- q_proj\n- v_proj", "|\n q_proj,\n v_proj\n"]
)
def test_a_list_is_written_in_a_file_as_in_a_flag(text, tmp_path):
    assert parsed(tmp_path, f"target_modules: {text}").target_modules == ["q_proj", "v_proj"]


@pytest.mark.parametrize("text", ["*_proj,0,no", "[*_proj, 0, no]", """['*_proj', "0", no,]"""])
def test_the_names_in_a_flags_list_stay_text(text):
    assert parse_settings("train", TrainSettings, ["--target_modules", text]).target_modules == ["*_proj", "0", "no"]


@pytest.mark.parametrize(
    "flags",
    [["[qk]_proj,layers.[0,1]"], ["[[qk]_proj, layers.[0,1]]"], ["[]", "--target_modules+", "[qk]_proj,layers.[0,1]"]],
)
def test_a_wildcards_brackets_are_not_the_lists(flags):
    settings = parse_settings("train", TrainSettings, ["--target_modules", *flags])
    assert settings.target_modules == ["[qk]_proj", "layers.[0,1]"]


def test_a_repeated_list_flag_gathers_its_values_in_place_of_the_files(tmp_path):
    flags = "--data a --data b --data c --data_weights 1,2 --data_weights 0.5 --trackers x --trackers 0"
    settings = parsed(tmp_path, "data_weights: [9]\ntrackers: [y]", *flags.split())
    assert (settings.data_weights, settings.trackers) == ([1, 2, 0.5], ["x", "0"])


def test_a_misspelt_flag_is_corrected():
    with pytest.raises(SystemExit, match=r"error: --max-steps is no setting; did you mean --max_steps\?$"):
        main(["train", "--max-steps", "3"])


def inspect_by(monkeypatch, work):
    monkeypatch.setattr("qtrain.cli.inspect.inspect", lambda settings: work())
    main(["inspect", "--model", "any"])


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "the host ran out of memory"),
        (lambda: np.empty(2**60, dtype=np.uint8), "the host ran out of memory"),
        (lambda: throw(torch.OutOfMemoryError("Tried to allocate 2 GiB")), "the GPU ran out of memory"),
        (lambda: throw(RuntimeError("CUDA error: out of memory\nFor debugging")), "the GPU ran out of memory"),
    ],
)
def test_running_out_of_memory_is_one_line_in_any_command(work, message, monkeypatch):
    with pytest.raises(SystemExit, match=rf"^qtrain inspect: error: {message}[^\n]*$"):
        inspect_by(monkeypatch, work)


def test_a_bug_keeps_its_traceback(monkeypatch):
    with pytest.raises(RuntimeError, match="must match the size"):
        inspect_by(monkeypatch, lambda: torch.ones(2) + torch.ones(3))


def test_ctrl_c_is_one_line_in_any_command(monkeypatch, capsys):
    with pytest.raises(SystemExit, match=r"^130$"):
        inspect_by(monkeypatch, lambda: throw(KeyboardInterrupt))
    assert capsys.readouterr().err == "qtrain inspect: interrupted\n"


def test_a_terminal_that_lacks_a_character_stops_nothing(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    inspect_by(monkeypatch, lambda: print("é", flush=True))
    assert terminal.buffer.getvalue() == b"\\xe9\n"


@pytest.mark.parametrize("prompt", ["~nobody-at-all", "007", "null", "a: b", "[1, 2]", "{x}", "-5 degrees", "a=b"])
def test_a_prompt_stays_text(prompt):
    assert parse_settings("generate", GenerateSettings, ["--prompt", prompt, "--raw"]).prompt == prompt


@pytest.mark.parametrize("command", ["train", "data", "eval", "generate", "merge"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "A Hub id, a folder or a .gguf file" in " ".join(capsys.readouterr().out.split())
