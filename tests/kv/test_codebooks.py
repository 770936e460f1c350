import pytest
import torch
from safetensors.torch import save_file

from qtrain import QtrainError
from qtrain.kv.codebooks import Codebooks

# Version 1, spelt out: files that users hold must go on opening.
METADATA = {
    "kind": "qtrain-kv-codebooks",
    "format_version": "1",
    "rope": "before, channel i paired with i + head_dim / 2",
    "layers": "3",
    "kv_heads": "2",
    "head_dim": "16",
    "entries": "256",
    "group_size": "4",
}


def write(path, metadata=None, **changes):
    tensors = {name: torch.randn(3, 8, 256, 4).half() for name in ("keys", "values")} | changes
    save_file(
        {name: tensor for name, tensor in tensors.items() if tensor is not None}, path, METADATA | (metadata or {})
    )
    return tensors


def test_version_1_opens_and_is_what_is_written(tmp_path):
    tensors = write(tmp_path / "first")
    Codebooks.read(tmp_path / "first").save(tmp_path / "second")
    keys, values, geometry, _ = Codebooks.read(tmp_path / "second")
    assert torch.equal(keys, tensors["keys"]) and torch.equal(values, tensors["values"]) and geometry == (3, 2, 16)
    assert (tmp_path / "first").stat().st_size == (tmp_path / "second").stat().st_size
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"kind": "pt"}}, "holds no KV codebooks"),
        ({"metadata": {"format_version": "2"}}, "format version 2, but this release of qtrain reads 1"),
        ({"metadata": {"rope": "after"}}, "RoPE is 'after'"),
        ({"metadata": {"layers": "many"}}, "its metadata lacks"),
        ({"metadata": {"kv_heads": "4"}}, "do not suit 3 layers with 4 key heads"),
        ({"values": None}, "values"),
        ({"values": torch.zeros(3, 16, 256, 2)}, "do not suit"),
        ({"keys": torch.zeros(5), "values": torch.zeros(5)}, "do not suit"),
        ({"keys": torch.full((3, 8, 256, 4), torch.nan)}, "NaN"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(changes, message, tmp_path):
    write(path := tmp_path / "kv", **changes)
    with pytest.raises(QtrainError, match=f"{path}: .*{message}"):
        Codebooks.read(path)


def test_what_is_no_whole_file_is_refused(tmp_path):
    write(path := tmp_path / "kv")
    path.write_bytes(path.read_bytes()[:-1])
    for source, message in [(path, "is damaged"), (tmp_path, "is a folder"), (tmp_path / "typo", "does not exist")]:
        with pytest.raises(QtrainError, match=message):
            Codebooks.read(source)
