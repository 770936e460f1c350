import json

import pytest

from support.quantizing import LENGTH, prose
from support.runs import qtrain_command, write_model


@pytest.fixture
def dense(tmp_path):
    return write_model(tmp_path / "model", gptq=False)


@pytest.fixture
def quantize(tmp_path, dense, capsys):
    """Returns the folder and the report."""
    (tmp_path / "text.txt").write_text(prose(12 * LENGTH))
    (tmp_path / "test.txt").write_text(prose(2 * LENGTH, seed=1))
    defaults = {"model": tmp_path / "model", "data": tmp_path / "text.txt", "eval_data": tmp_path / "test.txt"}
    defaults |= {"max_length": LENGTH, "windows": 10, "shuffle": False, "dtype": "float32", "method": "gptq", "bits": 4}

    def run(name="out", **settings):
        given = {key: value for key, value in (defaults | settings).items() if value is not None}
        qtrain_command("quantize", **given, output_dir=tmp_path / name)
        return tmp_path / name, json.loads(capsys.readouterr().out)

    return run
