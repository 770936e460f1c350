import json

import peft
import pytest
import torch
from safetensors.torch import load_file

import qtrain
from qtrain.training import run_inputs
from support.compare import relative_error
from support.gguf_files import write_gguf
from support.runs import metrics, qtrain_command, sums, write_rows


def test_every_command_takes_a_gguf_base_and_an_adapter_finds_it_again(train, tmp_path, capsys, monkeypatch):
    (tmp_path / "base").mkdir()
    write_gguf(tmp_path / "base" / "m.gguf", tie_word_embeddings=True)
    rows = write_rows(tmp_path / "rows.jsonl", sums(8))
    monkeypatch.chdir(tmp_path)
    run = train("run", model="base", data=rows, eval_data=rows, max_steps=4)
    before, after = metrics(run, "eval_loss").values()
    assert after < before - 0.1
    assert "Warning" not in capsys.readouterr().err and "GGUF " in (run / "README.md").read_text()

    (tmp_path / "base" / "another.gguf").touch()
    monkeypatch.chdir(run)
    capsys.readouterr()
    qtrain_command("eval", adapter=run, data=rows, dtype="float32")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(after, rel=1e-4)
    qtrain_command("data", model="../base/m.gguf", data=rows)
    assert json.loads(capsys.readouterr().out.splitlines()[1])["trained"] == "2 yes<|im_end|>"
    qtrain_command("generate", adapter=run, prompt="1 + 1?", max_new_tokens=3)
    assert capsys.readouterr().out.strip()
    with pytest.raises(SystemExit, match="does not read GGUF files"):
        qtrain_command("quantize", model="../base/m.gguf", method="gptq", bits=4, data=rows, output_dir="out")


def forget_chat_tokens(tensors):
    for name in tensors.keys() & {"token_embd.weight", "output.weight"}:
        tensors[name][0][1:3] = 0


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:Could not find a config")
@pytest.mark.parametrize("tied", [False, True])
def test_chat_tokens_are_trained_over_packed_tables_and_every_merge_keeps_them(tied, train, tmp_path, capsys):
    write_gguf(source := tmp_path / "m.gguf", kinds={}, kind="Q4_0", edit=forget_chat_tokens, tie_word_embeddings=tied)
    data, ids = tmp_path / "data.jsonl", torch.tensor([[1, 40, 41, 2]])
    train("run", model=source, max_steps=1)
    run = train("run", "--resume", model=source, max_steps=3, eval_data=data, sample_tokens=2)
    assert "<|im_start|>, <|im_end|>, so their embeddings are trained too" in capsys.readouterr().err
    rows = [tensor for name, tensor in load_file(run / "adapter_model.safetensors").items() if "tokens_delta" in name]
    assert rows and all(row.norm(dim=1).min() > 0.01 for row in rows)
    qtrain_command("eval", adapter=run, data=data, dtype="float32")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(metrics(run, "eval_loss")[3], rel=1e-4)

    expected = peft.PeftModel.from_pretrained(qtrain.load(source, device="cpu"), run, torch_device="cpu")
    for form, result in [("dense", ""), ("gguf", "model.gguf")]:
        qtrain_command("merge", adapter=run, format=form, output_dir=tmp_path / form)
        merged = qtrain.load(tmp_path / form / result, device="cpu")
        assert merged.config.tie_word_embeddings == tied
        assert relative_error(merged.model.embed_tokens(ids[:, ::3]), rows[-1][None]) < 0.01
        assert relative_error(merged.lm_head(torch.eye(64))[:, 1:3], expected.lm_head(torch.eye(64))[:, 1:3]) < 0.01
    with pytest.raises(SystemExit, match=r"cannot hold trained token embeddings.*write a whole model"):
        qtrain_command("merge", adapter=run, format="gguf-lora", output_dir=tmp_path / "lora")


def test_a_run_that_began_without_those_rows_resumes_without_them(train, tmp_path, monkeypatch):
    write_gguf(source := tmp_path / "m.gguf", edit=forget_chat_tokens)
    with monkeypatch.context() as patch:
        patch.setattr(run_inputs, "untrained_tokens", lambda *_, **__: [])
        train("run", model=source, max_steps=1)
    run = train("run", "--resume", model=source, max_steps=2)
    assert list(metrics(run)) == [1, 2]
    assert all("lora_" in name for name in load_file(run / "adapter_model.safetensors"))
    with pytest.raises(SystemExit, match="embed_tokens, which is quantized and cannot be trained"):
        train("other", model=source, modules_to_save="[embed_tokens]")
