import pytest

from qtrain import QtrainError
from qtrain.cli import _parse_settings, main
from qtrain.training.settings import GenerateSettings, TrainSettings


def parsed(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "run.yaml").write_text(text, encoding)
    return _parse_settings("train", TrainSettings, [*flags, "--config", str(tmp_path / "run.yaml")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_editors_save_it(encoding, tmp_path):
    text = "# é\r\ndata: données.csv\r\nlearning_rate: 1e-3\r\nseed: 1\r\n"
    settings = parsed(tmp_path, text, "--seed", "2", encoding=encoding)
    assert (settings.data, settings.learning_rate, settings.seed) == ("données.csv", 0.001, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("schedule:", "schedule has no value"),
        ("schedule: steep", "schedule"),
        ("shedule: cosine", "shedule"),
        ("batch_size: 1.5", "batch_size"),
        ("seed 1", "name: value"),
        ("seed: [", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_refused(text, message, tmp_path):
    with pytest.raises(QtrainError, match=message):
        parsed(tmp_path, text)


@pytest.mark.parametrize("prompt", ["007", "null", "a: b", "[1, 2]", "{x}", "-5 degrees", "a=b"])
def test_a_prompt_stays_text(prompt):
    assert _parse_settings("generate", GenerateSettings, ["--prompt", prompt, "--raw"]).prompt == prompt


@pytest.mark.parametrize("command", ["train", "data", "eval", "generate", "merge"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "A Hub id, a folder or a .gguf file" in " ".join(capsys.readouterr().out.split())
