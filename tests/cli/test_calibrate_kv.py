import json

import pytest
import torch
import torch.nn.functional as F

from qtrain.kv.codebooks import Codebooks
from qtrain.training import inference
from support.kv import coded_logits, write_codebooks
from support.runs import qtrain_command, sums, write_model, write_rows
from support.tokenizer import tiny_tokenizer
from support.trainer import with_two_layers


@pytest.fixture
def model(tmp_path, dense_twin):
    return {"model": tmp_path / "model", "dtype": "float32"}


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", sums(30))


@with_two_layers
def test_calibrated_codebooks_keep_the_loss_and_random_ones_do_not(model, rows, dense_twin, tmp_path, capsys):
    trained, random = tmp_path / "new" / "kv.safetensors", tmp_path / "random"
    qtrain_command("calibrate-kv", **model, data=rows, bits=4, iterations=2, output=trained)
    said = capsys.readouterr().err
    assert "Clustering: 100%" in said and "4-bit codebooks for 2 layers" in said and "tokens to calibrate on" in said

    write_codebooks(random, dense_twin, bits=1)
    losses = []
    for options in [{}, *({"kv_codebook": path, "kv_window": 0} for path in (trained, random))]:
        qtrain_command("eval", **model, data=rows, **options)
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert 0 < abs(losses[1] - losses[0]) < 0.01 < abs(losses[2] - losses[0])


@with_two_layers
def test_the_commands_refuse_another_models_codebooks(model, rows, tmp_path):
    write_model(tmp_path / "other")
    qtrain_command("calibrate-kv", model=tmp_path / "other", data=rows, bits=1, iterations=1, output=tmp_path / "kv")
    for command, text in [("generate", {"prompt": "Hello"}), ("eval", {"data": rows})]:
        with pytest.raises(SystemExit, match="made for another model"):
            qtrain_command(command, **model, **text, kv_codebook=tmp_path / "kv")


def test_eval_goes_through_the_codes(model, dense_twin, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(inference, "_CHUNK", 7)
    codebooks = write_codebooks(path := tmp_path / "kv", dense_twin)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Some words: ", "completion": "to predict"}] * 2)
    ids = torch.tensor(tiny_tokenizer().encode("Some words: to predict<|im_end|>"))
    expected = F.cross_entropy(coded_logits(dense_twin, codebooks, ids[:-1], 4)[-11:], ids[-11:]).item()

    qtrain_command("eval", **model, data=data, kv_codebook=path, kv_window=4)
    printed = capsys.readouterr()
    assert json.loads(printed.out)["loss"] == pytest.approx(expected, rel=1e-4)
    assert "window of 4, 22 of the trained tokens" in printed.err
    with pytest.raises(SystemExit, match="no code would be read"):
        qtrain_command("eval", **model, data=data, kv_codebook=path)


def test_generate_goes_through_the_codes(model, dense_twin, tmp_path, capsys):
    codebooks, tokenizer = write_codebooks(path := tmp_path / "kv", dense_twin), tiny_tokenizer()
    ids = tokenizer.encode("Once upon")
    for _ in range(6):
        ids.append(coded_logits(dense_twin, codebooks, torch.tensor(ids), 2, exact_prompt=9)[-1].argmax().item())
    answers = []
    for options in [{}, {"kv_codebook": path, "kv_window": 2}]:
        qtrain_command("generate", "--raw", **model, prompt="Once upon", max_new_tokens=6, **options)
        answers.append(capsys.readouterr().out)
    assert answers[0] != answers[1] == tokenizer.decode(ids[9:], skip_special_tokens=True) + "\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU sums k-means' clusters in no fixed order")
def test_a_run_ends_with_the_codebooks_of_its_adapter(train, rows, tmp_path):
    run = train("run", data=rows, max_steps=2, kv_bits=1)
    for name, source in [("tuned", {"adapter": run}), ("base", {"model": tmp_path / "model"})]:
        qtrain_command("calibrate-kv", **source, data=rows, bits=1, max_length=128, output=tmp_path / name)
    own, tuned, base = (
        Codebooks.read(path) for path in (run / "kv_codebook.safetensors", tmp_path / "tuned", tmp_path / "base")
    )
    assert torch.equal(own.keys, tuned.keys) and not torch.equal(own.keys, base.keys)

    train("run", "--resume", data=rows, max_steps=3)
    assert not torch.equal(Codebooks.read(run / "kv_codebook.safetensors").keys, own.keys)


def test_codebooks_stay_beside_only_their_own_adapter(train, rows):
    path = train("run", data=rows, max_steps=1, kv_bits=1) / "kv_codebook.safetensors"
    content = path.read_bytes()
    train("run", "--resume", data=rows, max_steps=1, kv_bits="null")
    assert path.read_bytes() == content
    train("run", "--resume", data=rows, max_steps=2)
    assert not path.exists() and path.with_suffix(".outdated-1.safetensors").read_bytes() == content

    path.write_bytes(b"the user's own")
    train("run", "--resume", data=rows, max_steps=2, kv_bits=1)
    assert path.with_suffix(".edited-1.safetensors").read_bytes() == b"the user's own" != path.read_bytes()


def test_long_prompts_are_calibration_text(model, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "abcdefghij" * 40, "completion": "k"}])
    qtrain_command("calibrate-kv", **model, data=data, max_length=64, bits=1, iterations=1, output=tmp_path / "kv")
    assert "from 402 tokens" in capsys.readouterr().err


def test_a_run_that_could_not_calibrate_does_not_start(train, rows, tmp_path):
    with pytest.raises(SystemExit, match="kv_bits: too little calibration text"):
        train("run", data=write_rows(tmp_path / "two.jsonl", sums(2)), kv_bits=2)
    write_model(tmp_path / "gpt2", "gpt2", gptq=False)
    with pytest.raises(SystemExit, match="kv_bits: a codebook cache needs one RoPE"):
        train("run", model=tmp_path / "gpt2", quantize="none", data=rows, kv_bits=2)
    write_model(tmp_path / "cohere", "cohere", gptq=False)
    with pytest.raises(SystemExit, match="kv_bits: layer 0 does not rotate"):
        train("run", model=tmp_path / "cohere", quantize="none", data=rows, kv_bits=2)
    assert not (tmp_path / "run").exists()


@with_two_layers
def test_mistakes_are_named_and_cost_no_file(model, rows, tmp_path, capsys):
    path = tmp_path / "kv"
    for options, message in [
        ({"bits": 3}, "bits is 3, but a codebook cache takes 1, 2 or 4"),
        ({"tokens": 256}, "too little calibration text: 255 tokens"),
        ({"output": rows}, "exists; choose another"),
        ({"output": f"{path}/"}, "is a folder; name a file in it"),
        ({"output": tmp_path / ("k" * 250)}, "name too long"),
    ]:
        with pytest.raises(SystemExit, match=message):
            qtrain_command("calibrate-kv", **model | {"data": rows, "bits": 2, "output": path} | options)
    assert not path.exists() and rows.read_text().count("\n") == 30
    assert "Recording" not in capsys.readouterr().err

    write_codebooks(path, write_model(tmp_path / "other", num_hidden_layers=3))
    with pytest.raises(SystemExit, match=r"made for 3 layers .* but this model has 2 layers"):
        qtrain_command("generate", **model, prompt="Hello", kv_codebook=path)
    with pytest.raises(SystemExit, match="kv_window is set, but there is no kv_codebook"):
        qtrain_command("eval", **model, data=rows, kv_window=8)
