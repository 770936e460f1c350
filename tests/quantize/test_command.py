"""`qtrain quantize`, on tiny random models."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import qtrain
from qtrain.quantize import draft, pipeline
from qtrain.quantize.source import Source
from support.cases import SLOW, crossed
from support.gptq import edited_json, edited_tensors
from support.quantizing import LENGTH, logit_error, on_test_text, prose, stored_tensors
from support.runs import write_model, write_rows
from support.tokenizer import tiny_tokenizer
from support.wrappers import DECODERS, WRAPPERS, write_family

QUICK = [("gemma4", 0), ("qwen3_5", 0)]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"bits": 3, "group_size": 32}),
        ("qwen2", {"symmetric": True, "act_order": False, "keep_dense": "down_proj,layers.0"}),
        ("gpt2", {"bits": 8}),
        ("gpt_neox", {"method": "quip", "bits": 3}),
        ("gemma", {"method": "quip", "bits": 2, "keep_dense": "o_proj"}),
        ("qwen2", {"method": "quip", "tune_epochs": 1}),
    ],
)
def test_the_report_is_that_of_the_folder(family, settings, quantize, tmp_path):
    dense = write_model(tmp_path / family, family, gptq=False)
    folder, report = quantize(model=tmp_path / family, **settings)
    model = qtrain.load(folder, dtype="float32")
    assert report["perplexity_before"] == pytest.approx(on_test_text(dense).loss.exp().item(), rel=1e-4)
    assert report["perplexity_after"] == pytest.approx(on_test_text(model).loss.exp().item(), rel=1e-4)
    assert logit_error(folder, dense) < 2 ** (3 - settings.get("bits", 4))

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, qtrain.QuantLinear)}
    stored = stored_tensors(folder)
    size = sum(stored[name].nbytes for name in stored if name.rpartition(".")[0] in layers and "bias" not in name)
    assert report["bits_per_weight"] == 8 * size / sum(layer.weight.numel() for layer in layers.values())
    assert not [name for name in layers for part in settings.get("keep_dense", "lm_head").split(",") if part in name]
    assert not list(tmp_path.glob("*.unfinished")) and (folder / "tokenizer.json").exists()


def test_the_folder_keeps_its_sources_names_and_tokens(quantize, tmp_path):
    write_model(source := tmp_path / "neox", "gpt_neox", gptq=False)
    with edited_json(source / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "LlamaTokenizer"
    with edited_json(source / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.Own"}
    folder, _ = quantize(model=source)
    layers, expected = ({name.rpartition(".")[0] for name in stored_tensors(path)} for path in (folder, source))
    assert layers == expected and "embed_out" in layers
    stock, own = AutoTokenizer.from_pretrained(folder), tiny_tokenizer()
    assert (stock.encode("so yes"), stock.chat_template) == (own.encode("so yes"), own.chat_template)
    assert "auto_map" not in (folder / "config.json").read_text()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param(family, settings, marks=() if (family, index) in QUICK else SLOW, id=f"{family}-{index}")
        for family in [*DECODERS, *WRAPPERS]
        for index, settings in enumerate([{"bits": 8}, {"method": "quip", "tune_epochs": 1}])
    ],
)
def test_each_block_is_calibrated_with_its_own_arguments(family, settings, quantize, tmp_path):
    """The report comes from the blocks, run one at a time, so it is the whole model's only if their inputs are."""
    (dense := write_family(tmp_path / family, family)).set_attn_implementation("eager")
    own = {"keep_dense": "altup"} if family == "gemma3n_text" else {}
    folder, report = quantize(model=tmp_path / family, windows=5, **settings, **own)
    model = qtrain.load(folder, dtype="float32")
    assert report["perplexity_before"] == pytest.approx(on_test_text(dense).loss.exp().item(), rel=1e-4)
    assert report["perplexity_after"] == pytest.approx(on_test_text(model).loss.exp().item(), rel=1e-4)
    assert "method" in settings or logit_error(folder, dense) < 2**-4
    if family in WRAPPERS:
        towers = (stored_tensors(path).items() for path in (folder, tmp_path / family))
        towers = ({name: tensor for name, tensor in own if "vis" in name or "projector" in name} for own in towers)
        torch.testing.assert_close(*towers, atol=0, rtol=0)


def test_tuning_the_signs_brings_the_logits_nearer(quantize, dense):
    (plain, _), (tuned, _) = (quantize(str(epochs), method="quip", bits=2, tune_epochs=epochs) for epochs in (0, 5))
    assert logit_error(tuned, dense) < 0.98 * logit_error(plain, dense)


def test_only_one_block_is_ever_in_memory(quantize, monkeypatch):
    read_block, held = Source.read_block, set()

    def watched(source, *arguments):
        read_block(source, *arguments)
        held.add(tuple(not next(block.parameters()).is_meta for block in source.blocks.values()))

    monkeypatch.setattr(Source, "read_block", watched)
    quantize()
    assert held == {(True, False), (False, True)}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("settings", "interrupted_at"), crossed([{}, {"method": "quip", "tune_epochs": 1}], [0, 1, 2]), ids=str
)
def test_an_interrupted_run_continues_to_the_same_files(settings, interrupted_at, quantize, tmp_path, monkeypatch):
    save_file, written = draft.save_file, []

    def fail_once(tensors, path, metadata):
        written.append(path.name)
        if len(written) == interrupted_at + 1:
            path.write_bytes(b"half of it")
            raise KeyboardInterrupt
        save_file(tensors, path, metadata)

    unbroken, expected = quantize("unbroken", **settings)
    monkeypatch.setattr(draft, "save_file", fail_once)
    with pytest.raises(SystemExit, match="130"):
        quantize(**settings)
    assert not (tmp_path / "out").exists()
    if interrupted_at:
        with pytest.raises(SystemExit, match="in which bits was 4 and not 2"):
            quantize(**settings, bits=2)

    folder, report = quantize(**settings)
    assert len(written) == 4 and report == pytest.approx(expected)
    assert {path.name for path in folder.iterdir()} == {path.name for path in unbroken.iterdir()}
    torch.testing.assert_close(stored_tensors(folder), stored_tensors(unbroken), rtol=0, atol=0)


def test_a_run_that_the_last_release_began_ends_in_its_layout(quantize, tmp_path, monkeypatch, caplog):
    unbroken, _ = quantize("unbroken", layout="gptq")
    write_shard = draft.Draft.write_shard

    def stop_after(*arguments):
        write_shard(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(draft.Draft, "write_shard", stop_after)
        quantize(layout="gptq")
    with edited_json(tmp_path / "out.unfinished" / "quantizing.json") as job:
        job["format_version"] = 1
        del job["layout"]
    folder, _ = quantize()
    assert "1 of 2 blocks are done" in caplog.text and caplog.messages[-1].endswith("only symmetric codes.")
    torch.testing.assert_close(stored_tensors(folder), stored_tensors(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "method", "refusal"),
    [
        ({}, "compressed-tensors", None),
        ({"layout": "gptq", "symmetric": True, "act_order": False}, "gptq", None),
        ({"layout": "gptq", "symmetric": True}, "gptq", "act-order has scattered"),
        ({"bits": 3}, "gptq", "only 4 and 8 bits"),
        ({"keep_dense": "v_proj"}, "gptq", "fuses model.layers.0.self_attn.q_proj with"),
    ],
)
def test_the_layout_is_one_that_vllm_loads_or_the_last_line_says_why_not(
    settings, method, refusal, quantize, tmp_path, caplog
):
    write_model(tmp_path / "one", gptq=False, num_hidden_layers=1, intermediate_size=192)
    folder, _ = quantize(model=tmp_path / "one", windows=4, **settings)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert config["quant_method"] == method and (folder / "quantize_config.json").exists() == (method == "gptq")
    assert refusal in caplog.messages[-1] if refusal else "will not load" not in caplog.text
    if method != "gptq":
        assert config["ignore"] == ["lm_head"] and config["config_groups"]["group_0"]["weights"]["group_size"] == 64
        assert "Groups have 64 inputs and not 128" in caplog.text


def test_more_damping_continues_from_the_block_that_needed_it(quantize, monkeypatch, caplog):
    hessian_at, calls = pipeline.hessian_at, []

    def singular_after_one_block(*arguments):
        calls.append(hessian := hessian_at(*arguments))
        return hessian + torch.eye(len(hessian)).to(hessian) if len(calls) <= 4 else torch.ones_like(hessian)

    monkeypatch.setattr(pipeline, "hessian_at", singular_after_one_block)
    with pytest.raises(SystemExit, match=r"layers\.1\.self_attn\.q_proj: its Hessian is singular"):
        quantize(damping=1e-9)
    quantize()
    assert "1 of 2 blocks are done" in caplog.text


def test_without_eval_data_some_windows_are_held_out(quantize, caplog):
    quantize(eval_data=None, windows=128)
    assert "leaves 11 windows" in caplog.text and "over 1 windows" in caplog.text


def test_a_long_prompt_is_calibration_text(quantize, tmp_path, caplog):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prose(8 * LENGTH), "completion": "k"}])
    quantize(data=rows, windows=128)
    assert "leaves 8 windows" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"windows": 1}, r"layers\.0\.self_attn\.o_proj has 128 inputs, which 64 tokens .* give more text"),
        ({"max_length": 512}, "eval_data has 129 tokens, and needs at least 512"),
        ({"method": "quip", "bits": 8}, "bits is 8, but quip takes 2, 3, 4"),
        ({"method": "quip", "group_size": 32}, "group_size is set, but the method quip"),
        ({"keep_dense": "mlp,?_proj"}, "keep_dense leaves nothing"),
        ({"keep_dense": "down"}, "keep_dense names down, but .* down_proj"),
        ({"windows": 2, "damping": 1e-12}, r"layers\.0\.self_attn\.q_proj: its Hessian is singular .* raise damping"),
    ],
)
def test_what_cannot_work_is_named_and_leaves_nothing(settings, message, quantize, tmp_path):
    with pytest.raises(SystemExit, match=message):
        quantize(**settings)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("method", ["gptq", "quip"])
def test_the_remedy_for_an_unsupported_width_works(method, quantize, tmp_path):
    dense = write_model(tmp_path / "odd", gptq=False, intermediate_size=100)
    with pytest.raises(SystemExit, match=r"layers\.0\.mlp\.\w+ has 100 .* multiple of 8 .* --keep_dense") as refusal:
        quantize(model=tmp_path / "odd", method=method)
    folder, _ = quantize(model=tmp_path / "odd", method=method, keep_dense=str(refusal.value).split()[-1])
    assert logit_error(folder, dense) < 0.5


@pytest.mark.parametrize("method", ["gptq", "quip"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("mlp.up_proj.weight", torch.nan, r"layers\.1\.mlp\.up_proj\.weight holds NaN"),
        ("mlp.up_proj.weight", 1e12, r"layers\.1\.mlp\.up_proj\.\w+ is too large"),
        ("input_layernorm.weight", 3e38, r"layers\.1\.self_attn\.q_proj: its inputs hold NaN"),
        ("mlp.down_proj.bias", torch.nan, r"down_proj\.bias holds NaN"),
    ],
)
def test_values_that_cannot_be_stored_are_named(method, name, value, message, quantize, tmp_path):
    write_model(tmp_path / "model", gptq=False, mlp_bias=True)
    with edited_tensors(tmp_path / "model") as tensors:
        tensors[f"model.layers.1.{name}"][3] = value
    with pytest.raises(SystemExit, match=message):
        quantize(method=method)
    assert not (tmp_path / "out").exists()


def test_a_used_folder_and_a_quantized_source_are_refused(quantize):
    folder, _ = quantize()
    with pytest.raises(SystemExit, match="not empty"):
        quantize()
    with pytest.raises(SystemExit, match="quantized already"):
        quantize("again", model=folder)
