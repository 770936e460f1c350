"""A Hub that is out of reach, or that refuses."""

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import httpx

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints import folder
from support.hub import hub_error
from support.models import tiny_model


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def test_a_cached_model_loads_offline(offline_cache):
    repository, commit = offline_cache / "models--owner--model", "0" * 40
    (dense := tiny_model()).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert torch.equal(qtrain.load("owner/model", device="cpu").lm_head.weight, dense.lm_head.weight)


@pytest.mark.parametrize(
    ("source", "message"),
    [("owner/model", "fetching it from the Hub failed: .*offline"), ("./modle", "there is no such folder$")],
)
def test_what_is_neither_a_folder_nor_cached(source, message, offline_cache):
    with pytest.raises(QtrainError, match=message):
        qtrain.load(source)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub_error(GatedRepoError), "it is gated"),
        (hub_error(RepositoryNotFoundError), "no such folder or Hub repository"),
        (httpx.ConnectError("Connection refused"), "from the Hub failed: Connection refused$"),
    ],
)
def test_a_refusal_is_one_line(error, message, monkeypatch):
    def download(*_):
        raise error

    monkeypatch.setattr(folder, "hf_hub_download", download)
    with pytest.raises(QtrainError, match=message):
        qtrain.load("owner/model")
