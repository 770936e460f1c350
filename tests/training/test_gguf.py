import json

import pytest
from safetensors.torch import load_file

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


def test_a_quantized_embedding_is_not_trained_and_that_is_said(train, tmp_path, capsys):
    def forget_chat_tokens(tensors):
        tensors["token_embd.weight"][0][1:3] = 0

    write_gguf(source := tmp_path / "m.gguf", edit=forget_chat_tokens)
    run = train("run", model=source, max_steps=1)
    assert "<|im_start|>, <|im_end|>, and its embedding is quantized" in capsys.readouterr().err
    assert all("lora_" in name for name in load_file(run / "adapter_model.safetensors"))
    with pytest.raises(SystemExit, match="embed_tokens, which is quantized and cannot be trained"):
        train("other", model=source, modules_to_save="[embed_tokens]")
