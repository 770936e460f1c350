import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import qtrain
from qtrain.checkpoints.folder import Folder
from qtrain.cli import merge_report
from qtrain.training.tokenizer import read_tokenizer
from support.experts import tiny_mixture
from support.models import tiny_model
from support.runs import qtrain_command, sums, write_model, write_rows
from support.tokenizer import tiny_tokenizer
from support.wrappers import tiny_family


@pytest.fixture
def printed(capsys):
    """Runs a command, and returns its JSON line and its log."""

    def run(command, **settings):
        capsys.readouterr()
        qtrain_command(command, dtype="float32", **settings)
        out, log = capsys.readouterr()
        return json.loads(out), log

    return run


def test_the_report_gives_the_losses_that_eval_does(train, printed, tmp_path):
    run, rows = train("run", max_steps=6), write_rows(tmp_path / "held_out.jsonl", sums(14)[10:])
    merge = {"adapter": run, "format": "source", "data": tmp_path / "data.jsonl", "max_length": 128}
    report, _ = printed("merge", **merge, eval_data=rows, output_dir=tmp_path / "merged")
    base, adapted, merged = (
        printed("eval", **model, data=rows)[0]["loss"]
        for model in ({"model": tmp_path / "model"}, {"adapter": run}, {"model": tmp_path / "merged"})
    )
    kept = (base - merged) / (base - adapted)
    expected = {"loss_base": base, "loss_adapter": adapted, "loss_merged": merged, "gain_kept": kept}
    assert report == pytest.approx(expected, rel=1e-4) and kept > 0.8
    written, own = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("merged", "model"))
    assert written.backend_tokenizer.to_str() == own.backend_tokenizer.to_str()
    assert written.chat_template == own.chat_template

    report, log = printed("merge", **merge, output_dir=tmp_path / "measured on data")
    assert report["gain_kept"] > 0.8 and "Measuring on 2 examples of data" in log


def test_with_no_data_it_says_so_and_keeps_the_runs_template_and_stops(train, printed, tmp_path):
    (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": 0}')
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "own.jinja").write_text(template)
    run = train("run", max_steps=1, chat_template=tmp_path / "own.jinja")
    report, log = printed("merge", adapter=run, format="source", output_dir=tmp_path / "merged")
    assert report == dict.fromkeys(["loss_base", "loss_adapter", "loss_merged", "gain_kept"])
    assert "Rounding stochastically" in log and "Nothing was measured" in log
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == template
    assert Folder(tmp_path / "merged").read_json("generation_config.json") == {"eos_token_id": [0, 2]}


def test_a_base_alone_has_no_gain_to_keep(printed, tmp_path):
    write_model(tmp_path / "dense", gptq=False)
    settings = {"model": tmp_path / "dense", "quantize": "nf4", "eval_data": write_rows(tmp_path / "a.jsonl", sums(2))}
    report, log = printed("merge", **settings, format="source", output_dir=tmp_path / "merged")
    assert report["loss_merged"] == report["loss_base"] and report["gain_kept"] is None and "no gain" in log


@pytest.mark.parametrize(("layout", "method"), [("auto", "compressed-tensors"), ("gptq", "gptq")])
def test_the_last_line_says_if_vllm_will_not_load_the_folder(layout, method, printed, tmp_path):
    write_model(tmp_path / "dense", gptq=False)
    settings = {"model": tmp_path / "dense", "quantize": "int4", "format": "source", "layout": layout}
    _, log = printed("merge", **settings, output_dir=tmp_path / "merged")
    assert Folder(tmp_path / "merged").read_json("config.json")["quantization_config"]["quant_method"] == method
    assert ("will not load" in log.splitlines()[-1]) == (layout == "gptq")


def test_source_means_gguf_for_a_gguf_base(train, printed, tmp_path):
    from support.gguf_files import write_gguf  # skips without the gguf package

    write_gguf(base := tmp_path / "base.gguf")
    run = train("run", model=base, max_steps=3)
    settings = {"adapter": run, "eval_data": tmp_path / "data.jsonl", "gguf_type": "Q8_0"}
    assert printed("merge", **settings, format="source", output_dir=tmp_path / "merged")[0]["gain_kept"] > 0.9
    qtrain_command("merge", adapter=run, format="gguf-lora", output_dir=tmp_path / "lora")
    assert [Folder(tmp_path / name).names() for name in ("merged", "lora")] == [
        ["Modelfile", "model.gguf"],
        ["adapter.gguf"],
    ]


def test_any_base_becomes_a_gguf_file_that_is_measured_on_what_the_run_held_out(train, printed, tmp_path):
    run = train("run", max_steps=6, eval_data=write_rows(tmp_path / "held_out.jsonl", sums(14)[10:]))
    report, _ = printed("merge", adapter=run, format="gguf", output_dir=tmp_path / "merged")
    assert report["loss_adapter"] == pytest.approx(printed("eval", adapter=run)[0]["loss"], rel=1e-4)
    assert report["gain_kept"] == pytest.approx(1, abs=0.05)
    assert 'PARAMETER stop "<|im_end|>"' in (tmp_path / "merged" / "Modelfile").read_text()


def test_a_small_update_to_a_16_bit_bases_norm_reaches_the_gguf_file(train, tmp_path):
    tiny_model().bfloat16().save_pretrained(base := tmp_path / "dense")
    tiny_tokenizer().save_pretrained(base)
    run = train("run", model=base, quantize="none", modules_to_save="model.norm", learning_rate=2e-5, max_steps=2)
    qtrain_command("merge", adapter=run, format="gguf", output_dir=tmp_path / "merged")
    trained = load_file(run / "adapter_model.safetensors")["base_model.model.model.norm.weight"]
    assert not torch.equal(trained, trained.bfloat16().float())
    assert torch.equal(qtrain.load(tmp_path / "merged", dtype="float32", device="cpu").model.norm.weight, trained)


def test_a_model_that_is_too_large_to_measure_is_kept(train, printed, tmp_path, monkeypatch):
    run = train("run", max_steps=1, eval_data=write_rows(tmp_path / "held_out.jsonl", sums(14)[10:]))
    monkeypatch.setattr(merge_report, "summed_loss", mock.Mock(side_effect=torch.OutOfMemoryError))
    report, log = printed("merge", adapter=run, format="gguf", output_dir=tmp_path / "merged")
    assert report["gain_kept"] is None and "no room to measure" in log and (tmp_path / "merged" / "model.gguf").exists()


def test_new_tokens_reach_the_gguf_file(train, printed, tmp_path):
    write_model(tmp_path / "dense", gptq=False)
    tokens = [f"<{index}>" for index in range(40)]  # more than the embedding has rows to spare
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": tokens[-n]} for n in range(1, 5)])
    (tmp_path / "new.yaml").write_text(json.dumps({"new_tokens": tokens}))
    run = train("run", model=tmp_path / "dense", quantize="none", data=rows, config=tmp_path / "new.yaml", max_steps=3)
    report, _ = printed("merge", adapter=run, format="gguf", eval_data=rows, output_dir=tmp_path / "merged")
    assert report["loss_merged"] == pytest.approx(report["loss_adapter"], rel=0.02)
    assert read_tokenizer(str(tmp_path / "merged" / "model.gguf")).encode(tokens[-1]) == [301]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "absent"}, "data is set, but the format dense"),
        ({"format": "source", "eval_data": "absent"}, "eval_data is set, but the format dense"),
        ({"format": "source", "quantize": "int4", "gguf_type": "Q8_0"}, "gguf_type is set, but the format source"),
        ({"layout": "gptq"}, "layout is set, but only the format source"),
        ({"format": "source", "quantize": "nf4", "layout": "gptq"}, "GPTQ cannot hold NF4"),
        ({"format": "gguf-lora"}, "pass --adapter"),
        ({"format": "gguf", "gguf_type": "Q9"}, "'Q9' is not supported"),
        ({"format": "source", "quantize": "mlp=fp8,int4"}, "no one format holds both"),
    ],
)
def test_a_refusal_leaves_nothing_behind(settings, message, tmp_path):
    write_model(tmp_path / "dense", gptq=False)
    with pytest.raises(SystemExit, match=message):
        qtrain_command("merge", model=tmp_path / "dense", **settings, output_dir=tmp_path / "merged")
    assert Folder(tmp_path).names() == ["dense"]


def test_a_family_without_gguf_is_refused_before_it_loads(tmp_path, monkeypatch):
    write_model(tmp_path / "dense", "gpt_neox", gptq=False)
    monkeypatch.delattr("qtrain.training.inputs.load_adapted")
    with pytest.raises(SystemExit, match="but not for gpt_neox"):
        qtrain_command("merge", model=tmp_path / "dense", format="gguf", output_dir=tmp_path / "merged")


def test_a_run_on_experts_is_written_in_each_format(train, printed, tmp_path):
    tiny_mixture(num_hidden_layers=1, output_router_logits=True).save_pretrained(tmp_path / "experts")
    tiny_tokenizer().save_pretrained(tmp_path / "experts")
    run, rows = train("run", model=tmp_path / "experts", max_steps=4), tmp_path / "data.jsonl"
    merge = {
        "adapter": run,
        "format": "source",
        "data": rows,
        "eval_data": write_rows(tmp_path / "held.jsonl", sums(3)),
    }
    report, _ = printed("merge", **merge, output_dir=tmp_path / "source")
    assert report["gain_kept"] > 0.8

    qtrain_command("merge", adapter=run, quantize="int4", output_dir=tmp_path / "dense")
    qtrain_command("merge", adapter=run, format="vllm-lora", output_dir=tmp_path / "vllm")
    for written in ({"model": tmp_path / "dense"}, {"adapter": tmp_path / "vllm"}):
        loss = printed("eval", **written, data=merge["eval_data"])[0]["loss"]
        assert loss == pytest.approx(report["loss_adapter"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("stock_qwen3_5_moe_on_the_cpu")
@pytest.mark.parametrize("is_wrapper", [False, True])
def test_dense_experts_are_merged_in_their_own_dtype(is_wrapper, train, printed, tmp_path, capsys):
    (tiny_family("qwen3_5_moe") if is_wrapper else tiny_mixture()).bfloat16().save_pretrained(tmp_path / "experts")
    tiny_tokenizer().save_pretrained(tmp_path / "experts")
    run, rows = train("run", model=tmp_path / "experts", max_steps=2), tmp_path / "data.jsonl"
    qtrain_command("merge", adapter=run, output_dir=tmp_path / "dense")
    assert "unmerged model in bfloat16" in capsys.readouterr().out
    expected = printed("eval", adapter=run, quantize="none", data=rows)[0]["loss"]
    assert printed("eval", model=tmp_path / "dense", data=rows)[0]["loss"] == pytest.approx(expected, rel=0.01)
