"""Every file and every token that the user gave is trained."""

import json

import pytest

from support.runs import metrics, qtrain_command, sums, write_model, write_rows


def long_rows(*lengths):
    return [{"prompt": "a" * (length - 4), "completion": "end"} for length in lengths]


def test_rows_that_fit_the_model_are_trained_whole(tmp_path, capsys):
    write_model(tmp_path / "model", gptq=False, max_position_embeddings=2048, num_hidden_layers=1)
    rows = write_rows(tmp_path / "rows.jsonl", long_rows(1500, 600, 400, 1100, 600))
    settings = {"model": tmp_path / "model", "data": rows, "eval_data": rows, "output_dir": tmp_path / "run"}
    qtrain_command("train", **settings, shuffle=False, sample_tokens=2)
    assert list(metrics(tmp_path / "run", "tokens").values()) == [1500, 1000, 1100, 600]  # short ones pack as ever
    capsys.readouterr()
    qtrain_command("eval", adapter=tmp_path / "run")
    assert json.loads(capsys.readouterr().out)["tokens"] == 5 * len([*"end", "<|im_end|>"])


def test_a_row_that_outruns_the_model_stops_the_run_unless_it_may_be_cut(dense_twin, tmp_path, capsys):
    settings = {"model": tmp_path / "model", "data": write_rows(tmp_path / "rows.jsonl", long_rows(512, 513))}
    with pytest.raises(SystemExit, match=r"line 2: this row has 513 tokens.*--max_length 512"):
        qtrain_command("data", **settings)
    qtrain_command("data", **settings, max_length=512)
    assert "rows truncated to max_length=512: 1" in capsys.readouterr().err


def test_text_that_only_calibrates_needs_no_length(train, tmp_path):
    run = train("run", max_length="null", max_steps=1, kv_bits=1, data=write_rows(tmp_path / "a.jsonl", sums(30)))
    assert (run / "kv_codebook.safetensors").exists()
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "a", "completion": "b" * 600}])
    qtrain_command("merge", adapter=run, format="source", data=rows, output_dir=tmp_path / "merged")
    assert (tmp_path / "merged" / "config.json").exists()


def test_a_held_out_file_is_not_trained_with_its_folder(train, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    write_rows(folder / "first.jsonl", sums(2))
    with pytest.raises(SystemExit, match=r"kept\.jsonl is to be held out"):
        train("run", data=folder, eval_data=write_rows(folder / "kept.jsonl", sums(1)))
    (folder / "first.jsonl").rename(folder / "train.jsonl")
    assert metrics(train("run", data=folder, eval_data=(folder / "kept.jsonl").rename(folder / "test.jsonl")))


def test_repeated_flags_add_up(dense_twin, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "a,b.jsonl", sums(3))
    write_rows(tmp_path / "[c].jsonl", sums(5)[3:])
    write_rows(tmp_path / "[d].jsonl", sums(6)[5:])
    flags = "--data a,b.jsonl --data=[c].jsonl --eval_data [d].jsonl --target_modules q_proj --target_modules+ v_proj"
    qtrain_command("train", *flags.split(), model="model", output_dir="run", max_steps=1)
    qtrain_command("train", "--resume", output_dir="run", max_steps=2)
    assert capsys.readouterr().err.count("a,b.jsonl, [c].jsonl: 5 examples") == 2
    assert sorted(json.loads((tmp_path / "run/adapter_config.json").read_text())["target_modules"]) == [
        "q_proj",
        "v_proj",
    ]
