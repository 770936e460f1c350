"""Checkpoints on a Hub that moves, fails, refuses or is out of reach."""

import json
import shutil
from itertools import product

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints.checkpoint import open_checkpoint
from qtrain.checkpoints.folder import Folder, at_revision, split_revision
from qtrain.checkpoints.hub import pinned_revisions
from support.gguf_files import write_gguf
from support.models import tiny_model

NAME, STOPS = "owner/model", [5, 6, 7]
SHARD = "model-00002-of"


@pytest.fixture
def dense(hub, tmp_path):
    """On the Hub in shards, beside files that nobody needs."""
    model = tiny_model()
    model.generation_config.eos_token_id = STOPS
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    for name in ("README.md", "pytorch_model.bin"):
        (tmp_path / name).write_text("unused")
    hub.push(NAME, tmp_path)
    return model


def assert_opens(source, dense):
    model = qtrain.load(source, device="cpu")
    assert torch.equal(model.lm_head.weight, dense.lm_head.weight)
    assert model.generation_config.eos_token_id == dense.generation_config.eos_token_id
    return model


def cut_off(hub, how):
    hub.reset()
    if how == "offline":
        hub.go_offline()
    else:
        hub.fail(how)


def test_only_the_files_that_are_needed_are_fetched_and_only_once(hub, dense, tmp_path, caplog):
    assert_opens(NAME, dense)
    needed = [path.name for path in tmp_path.iterdir() if path.suffix in (".json", ".safetensors")]
    assert hub.downloads() == sorted(needed)
    assert "No files matched" not in caplog.text
    hub.reset()
    assert_opens(NAME, dense)
    assert len(hub.requests) <= 2 and not hub.downloads()


@pytest.mark.parametrize(("status", "file"), [(429, "generation_config.json"), (503, SHARD), (None, SHARD)])
@pytest.mark.parametrize("is_listed", [True, False])
def test_a_passing_error_is_not_an_absent_file(hub, dense, status, file, is_listed):
    hub.fail(status, file if is_listed else f"{file}|/tree/")
    with pytest.raises(QtrainError, match=f"{file}.* is not in the cache, and fetching it from the Hub failed"):
        qtrain.load(NAME)
    hub.reset()
    assert_opens(NAME, dense)


@pytest.mark.parametrize("how", [503, "offline"])
def test_a_download_that_broke_off_is_not_taken_for_the_whole_model(hub, dense, how):
    hub.fail(429, "generation_config.json")
    with pytest.raises(QtrainError):
        qtrain.load(NAME)
    cut_off(hub, how)
    with pytest.raises(QtrainError, match=r"generation_config\.json is not in the cache"):
        qtrain.load(NAME)


def test_a_short_outage_is_waited_out(hub, dense):
    hub.fail(429, times=3)
    assert_opens(NAME, dense)
    assert hub.waited


@pytest.mark.parametrize("filler", [qtrain.load, AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize("shard_size", ["200KB", "1GB"])
def test_a_cached_model_opens_at_once(hub, tmp_path, filler, shard_size):
    (dense := tiny_model()).save_pretrained(tmp_path, max_shard_size=shard_size)
    commit = hub.push(NAME, tmp_path)
    filler(NAME)
    for how, source in product([429, 503, None, "offline"], [NAME, f"{NAME}@{commit}"]):
        cut_off(hub, how)
        assert_opens(source, dense)
        assert len(hub.requests) <= 1 and not hub.waited


@pytest.mark.parametrize("how", [503, "offline"])
@pytest.mark.parametrize("source", [NAME, f"{NAME}/q8/m.gguf"])
def test_a_gguf_file_that_was_fetched_by_name_opens_at_once(hub, tmp_path, source, how):
    write_gguf(tmp_path / "m.gguf")
    commit = hub.push(NAME, {"q8/m.gguf": (tmp_path / "m.gguf").read_bytes()})
    hf_hub_download(NAME, "q8/m.gguf")
    cut_off(hub, how)
    assert open_checkpoint(source).commit == commit
    assert len(hub.requests) <= 1 and not hub.waited


def test_settings_beside_the_config_are_not_guessed_away(hub, dense, tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "checkpoint_format": "gptq_v2"}))
    hub.push(NAME, tmp_path)
    hf_hub_download(NAME, "config.json")
    hub.fail(503, times=2)
    assert open_checkpoint(NAME).settings.checkpoint_format == "gptq_v2"


def test_names(hub):
    hub.push(NAME, {"config.json": "{}", "a/b.txt": "", "c.txt": "c"})
    hf_hub_download(NAME, "a/b.txt")
    hub.fail(503)
    with pytest.raises(QtrainError, match=r"list of its files is not in the cache.*503"):
        Folder(NAME).names()
    hub.reset()
    assert Folder(NAME).names() == ["a/b.txt", "c.txt", "config.json"]
    hub.fail(503)
    assert Folder(NAME).names() == ["a/b.txt", "c.txt", "config.json"]
    hub.go_offline()
    assert Folder(NAME).names() == ["a/b.txt", "config.json"]


def test_a_mirror_that_only_serves_files(hub, dense):
    hub.fail(404, r"/api/|/(model\.safetensors|quant\w+\.json)$")
    assert_opens(NAME, dense)


def test_files_come_from_one_commit_while_the_branch_moves(hub):
    first = hub.push(NAME, {"config.json": "{}", "a.txt": "old", "b.txt": "old"})
    folder = Folder(NAME)
    with pinned_revisions():
        assert Folder(NAME).commit == folder.commit == first
        second = hub.push(NAME, {"config.json": "{}", "a.txt": "new", "b.txt": "new", "c.txt": "new"})
        assert Folder(NAME).find("a.txt").read_text() == "old"
    assert folder.find("b.txt").read_text() == "old" and folder.find("c.txt") is None
    assert Folder(NAME).commit == second


@pytest.mark.parametrize("branch", ["small", "refs/pr/1", "trial/2"])
def test_a_revision_is_named_after_an_at_sign(hub, dense, tmp_path_factory, branch):
    (other := tiny_model()).save_pretrained(folder := tmp_path_factory.mktemp("other"))
    commit = hub.push(NAME, folder, branch)
    for revision in (branch, commit):
        assert assert_opens(f"{NAME}@{revision}", other).name_or_path == NAME
    hub.go_offline()
    assert open_checkpoint(f"{NAME}@{branch}").commit == commit
    assert open_checkpoint(folder).commit is None


def test_a_gguf_file_has_a_revision_too(hub, tmp_path):
    write_gguf(tmp_path / "m.gguf")
    hub.push(NAME, {"README.md": ""})
    commit = hub.push(NAME, tmp_path, "refs/pr/1")
    for source in (f"{NAME}@refs/pr/1", f"{NAME}@refs/pr/1/m.gguf", f"{NAME}@{commit}/m.gguf"):
        checkpoint = open_checkpoint(source)
        assert (checkpoint.config.name_or_path, checkpoint.commit) == (f"{NAME}/m.gguf", commit)


@pytest.mark.parametrize(
    ("source", "plain", "revision"),
    [
        ("gpt2@v1.0", "gpt2", "v1.0"),
        ("owner/name@trial%2F2", "owner/name", "trial/2"),
        ("owner/name@refs/pr/3/q4/m.GGUF", "owner/name/q4/m.GGUF", "refs/pr/3"),
        ("owner/name.gguf@v1/m@2.gguf", "owner/name.gguf/m@2.gguf", "v1"),
        ("owner/name@q4.gguf", "owner/name", "q4.gguf"),
        ("owner/name/m@2.gguf", "owner/name/m@2.gguf", None),
        ("./absent@1", "./absent@1", None),
    ],
)
def test_a_source_and_its_revision(source, plain, revision):
    assert split_revision(source) == (plain, revision)
    assert at_revision(plain, revision) == at_revision(source, revision) == source


def test_a_local_path_with_an_at_sign_stays_a_path(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (dense := tiny_model()).save_pretrained(source := "models/llama@2")
    assert assert_opens(source, dense).name_or_path == at_revision(source, "v1") == source
    write_gguf(tmp_path / "m.gguf")
    shutil.move("m.gguf", source)
    assert open_checkpoint(f"{source}/m.gguf").commit is None
    assert not hub.requests


@pytest.mark.parametrize(
    ("source", "fault", "message"),
    [
        ("./modle", None, "there is no such folder$"),
        ("owner/other", None, "no such folder or Hub repository"),
        (f"{NAME}@absent", None, "no such branch, tag or commit"),
        (f"{NAME}@{'0' * 40}", None, "no such branch, tag or commit"),
        (NAME, {"status": 403, "code": "GatedRepo"}, "it is gated"),
        (NAME, {"status": 503}, "no such folder, and fetching it from the Hub failed: .*503.*$"),
    ],
)
def test_a_refusal_is_one_line(hub, source, fault, message):
    hub.push(NAME, {"config.json": "{}"})
    if fault:
        hub.fail(**fault)
    with pytest.raises(QtrainError, match=message):
        qtrain.load(source)


@pytest.mark.parametrize("source", [NAME, f"{NAME}@{'0' * 40}"])
def test_what_is_not_cached_cannot_be_had_offline(hub, source):
    hub.go_offline()
    with pytest.raises(QtrainError, match=r"fetching it from the Hub failed: .*offline"):
        qtrain.load(source)
