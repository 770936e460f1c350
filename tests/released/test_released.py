"""What the release bffd3bd stored, as make.py had it write that."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.runs import qtrain_command

RELEASE = Path(__file__).parent / "bffd3bd"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch, own_accelerate_state):
    """Its runs name the folder that they were made in, so the commands name the base and the data anew."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def printed_loss(capsys, *flags):
    capsys.readouterr()
    qtrain_command("eval", *flags, data="data.jsonl", dtype="float32")
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.mark.parametrize("kv", ["", " --kv_codebook run/kv_codebook.safetensors --kv_window 4"])
def test_a_run_and_its_codebook_give_the_loss_that_they_gave(kv, capsys):
    expected = json.loads(Path("losses.json").read_text())[f"--adapter run{kv}"]
    assert printed_loss(capsys, *f"--model base --adapter run{kv}".split()) == pytest.approx(expected, rel=1e-5)


def test_a_quantized_model_gives_the_loss_that_it_gave_on_the_same_tokens(capsys):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(f"run/{name}", "gptq")
    expected = json.loads(Path("losses.json").read_text())["--model gptq"]
    assert printed_loss(capsys, "--model", "gptq") == pytest.approx(expected, rel=1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the unbroken run was a CPU's")
def test_a_run_resumes_with_the_tokenizer_that_it_began_with(capsys):
    qtrain_command("data", model="base", data="data.jsonl")
    assert "619 tokens" not in capsys.readouterr().err  # a new run's tokens are others

    for steps in (3, 4):
        qtrain_command("train", "--resume", output_dir="run", model="base", data="data.jsonl", max_steps=steps)
        assert "12 examples, 619 tokens" in capsys.readouterr().err
    adapters = map(load_file, ("run/adapter_model.safetensors", "adapter-at-step-4.safetensors"))
    torch.testing.assert_close(*adapters, rtol=0, atol=1e-4)  # processors differ in their last bits
    assert not list(Path("run").glob("*edited*"))


@pytest.mark.parametrize("command", ["train", "merge"])
def test_its_base_is_known_by_the_samples_in_its_checkpoint(command):
    tensors = load_file("base/model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, "base/model.safetensors")
    flags = {"train": "--resume --output_dir run --data data.jsonl", "merge": "--adapter run --output_dir merged"}
    with pytest.raises(SystemExit, match="its files are others"):
        qtrain_command(command, *flags[command].split(), model="base")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the unbroken run was a CPU's")
def test_a_run_that_began_on_the_plain_path_goes_on_unpacked(capsys):
    for steps in (3, 4):
        qtrain_command("train", "--resume", output_dir="gemma-run", model="gemma", data="data.jsonl", max_steps=steps)
        assert "The run began unpacked" in capsys.readouterr().err
    adapters = map(load_file, ("gemma-run/adapter_model.safetensors", "gemma-adapter-at-step-4.safetensors"))
    torch.testing.assert_close(*adapters, rtol=0, atol=1e-4)
