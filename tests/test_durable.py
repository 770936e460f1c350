import os

import pytest
import torch
from safetensors.torch import save_file

from qtrain import durable
from qtrain.errors import QtrainError
from support.runs import names_in


@pytest.fixture(params=[0o002, 0o027, 0o077], ids=oct)
def umask(request):
    before = os.umask(request.param)
    yield request.param
    os.umask(before)


def test_a_result_has_one_writer(tmp_path):
    with durable.staged(tmp_path / "merged") as staging:
        (staging / "first").touch()
        with pytest.raises(QtrainError, match="another process is writing"), durable.staged(tmp_path / "merged"):
            pass
    assert names_in(tmp_path) == ["merged"] and names_in(tmp_path / "merged") == ["first"]


def test_a_failed_write_leaves_the_file_as_it_was(tmp_path):
    durable.write_file(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), durable.staged_file(tmp_path / "file") as staging:
        staging.write_bytes(b"ne")
        raise KeyboardInterrupt
    assert names_in(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"old"


def test_safetensors_files_take_the_umasks_mode(umask, tmp_path):
    tensors = {"weight": torch.zeros(1)}
    with durable.staged(tmp_path / "folder") as staging:
        (staging / "inner").mkdir()
        save_file(tensors, staging / "inner" / "weights")
    (tmp_path / "weights.partial").touch(0o600)  # as a kill leaves it
    with durable.staged_file(tmp_path / "weights") as staging:
        save_file(tensors, staging)

    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("weights", "folder/inner/weights", "folder/inner")]
    assert modes == [0o666 & ~umask, 0o666 & ~umask, 0o777 & ~umask]
