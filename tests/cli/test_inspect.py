import re
import weakref

import pytest

import qtrain
from qtrain.formats import gptq
from qtrain.layers.experts.stacks import Outline
from support.expert_folders import write_expert_folder
from support.experts import tiny_mixture
from support.gptq import edited_tensors, write_gptq_folder
from support.models import tiny_model
from support.packed import AWQ, awq_layer
from support.runs import qtrain_command
from support.shared import fixture_folder


def inspected(model, capsys, section=1):
    qtrain_command("inspect", model=model)
    return [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.split("\n\n")[section].splitlines()]


def test_it_says_what_is_fused_and_why_the_rest_is_not(tmp_path, capsys):
    tiny_model("starcoder2", attention_dropout=0.1).save_pretrained(tmp_path)
    rows = inspected(tmp_path, capsys, section=2)
    assert ["self_attn.k_proj", "linear, in a group of 3", "2"] in rows
    assert ["input_layernorm", "transformers' own code", "2"] in rows
    assert inspected(tmp_path, capsys, section=3) == [
        ["Fused attention: no, because of attention dropout."],
        ["Packing: yes."],
        ["Fused loss: yes."],
        ["Sequence parallelism: no, because of attention dropout."],
    ]


def test_rows_by_kind_and_format_with_a_tied_head_counted_once(tmp_path, capsys):
    dense = tiny_model("qwen2", tie_word_embeddings=True)
    write_gptq_folder(dense, tmp_path, {"v_proj": None, "up_proj": {"bits": 8}})
    rows = inspected(tmp_path, capsys)
    assert ["embed_tokens + lm_head", "float32", "1", "19,200", "75.00 KiB", "32.00"] in rows
    assert ["self_attn.q_proj", "int4, groups of 32", "2", "16,384", "9.50 KiB", "4.75"] in rows
    assert ["self_attn.q_proj.bias", "float32", "2", "256", "1.00 KiB", "32.00"] in rows
    assert ["self_attn.v_proj", "float32", "2", "8,192", "32.00 KiB", "32.00"] in rows
    assert ["mlp.up_proj", "int8, groups of 32", "2", "12,288", "13.12 KiB", "8.75"] in rows
    assert rows[-2][:3] == ["Quantized", "12", "77,824"]
    assert rows[-1][:3] == ["Total", str(len(list(dense.parameters()))), f"{dense.num_parameters():,}"]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("quip-official-e8p12", ["self_attn.q_proj + k_proj + v_proj", "QuIP# E8P12", "2", "262,144"]),
        ("gguf-q4_k_m", ["mlp.down_proj", "GGUF Q6_K", "1", "131,072"]),
        ("bnb-nf4-doublequant", ["mlp.down_proj", "NF4, blocks of 64", "1", "131,072"]),
        ("moe-gptoss-mxfp4", ["mlp.experts.gate_up_proj", "MXFP4", "2", "196,608"]),
        ("moe-qwen3-gguf", ["mlp.experts.down_proj", "GGUF Q6_K", "1", "131,072"]),
        ("fp8-block128", ["mlp.down_proj", "FP8, blocks of 128x128", "1", "131,072"]),
    ],
)
def test_the_quantized_size_is_what_the_loaded_model_holds(name, row, capsys):
    rows, model = inspected(fixture_folder(name), capsys), qtrain.load(fixture_folder(name), device="cpu")
    assert row in [found[:4] for found in rows]
    size = sum(part.nbytes for part in model.parameters() if not (part.is_floating_point() or type(part) is Outline))
    assert rows[-2][3] == f"{size / 1024:.2f} KiB"


def test_experts_are_counted_as_the_stock_model_counts_them(tmp_path, capsys):
    write_expert_folder(dense := tiny_mixture(), tmp_path, AWQ, awq_layer)
    total, idle = dense.num_parameters(), 2 * (5 - 2) * 3 * 32 * 64
    assert inspected(tmp_path, capsys, section=0)[1:] == [
        ["Experts: 5 in each of 2 layers, of which a token uses 2."],
        [f"Active weights: {total - idle:,} of {total:,}."],
    ]
    rows = inspected(tmp_path, capsys)
    assert ["mlp.experts.gate_up_proj", "int4, groups of 32", "2", "40,960", "23.75 KiB", "4.75"] in rows
    assert ["mlp.gate", "float32", "2", "640", "2.50 KiB", "32.00"] in rows
    assert rows[-1][:3] == ["Total", str(len(list(dense.parameters()))), f"{total:,}"]


def test_layers_are_let_go_as_they_are_counted(tmp_path, capsys, monkeypatch):
    write_gptq_folder(tiny_model(), tmp_path)
    held, read_gptq = [], gptq.read_gptq

    def noted_read(*arguments):
        assert all(reference() is None for reference in held[:-2])
        weight = read_gptq(*arguments)
        held.append(weakref.ref(weight.tensors[0]))
        return weight

    monkeypatch.setattr(gptq, "read_gptq", noted_read)
    inspected(tmp_path, capsys)
    assert len(held) == 14


def test_a_checkpoint_that_would_not_load_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["model.extra.weight"] = tensors["model.norm.weight"].clone()
    with pytest.raises(SystemExit, match=r"no place for the tensor model\.extra\.weight"):
        qtrain_command("inspect", model=tmp_path)
