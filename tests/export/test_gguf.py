import peft
import pytest
import torch
from safetensors.torch import load_file

import qtrain
from qtrain.checkpoints.gguf import GgufCheckpoint
from qtrain.errors import QtrainError
from qtrain.export.gguf_lora import write_gguf_lora
from qtrain.export.gguf_model import write_gguf_model
from qtrain.formats.gguf import BLOCK_TYPES, gguf_weight, with_codes
from support.compare import relative_error
from support.gguf_files import gguf, llama_cpp_logits, needs, stored_fields, stored_tensors, write_gguf
from support.models import random_ids, tiny_model, with_adapters
from support.shared import fixture_folder
from support.tokenizer import tiny_tokenizer

EVERY_LAYER = ["embed_tokens", "lm_head", "q_proj", "k_proj", "o_proj", "down_proj"]
UNEVEN = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"o_proj": 3}}
FLOATS = {"kinds": {}, "kind": "F32", "head_dim": 16}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1, "initializer_range": 0.05}

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")


def adapted(source, lora=None, **options):
    dense = write_gguf(source, **options)
    return with_adapters(qtrain.load(source, device="cpu"), dense, **lora or {})[0].eval()


def export(model, source, kind=None, text=None, **options):
    write_gguf_model(model, str(source), path := source.with_name("out.gguf"), kind, text, **options)
    return path


@torch.no_grad()
def logit_error(path, model, ids=None):
    ids = random_ids() if ids is None else ids
    return relative_error(qtrain.load(path, device="cpu")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_files_factors_add_up_to_the_merged_models_change(tmp_path, family):
    model = adapted(source := tmp_path / "m.gguf", UNEVEN | {"target_modules": EVERY_LAYER}, family=family, **FLOATS)
    write_gguf_lora(model, tmp_path / "lora.gguf")
    before, after, lora = (
        {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
        for path in (source, export(model, source), tmp_path / "lora.gguf")
    )
    assert logit_error(tmp_path / "out.gguf", model) < 1e-5
    assert len(lora) == 2 * (2 + 2 * 4)
    alpha = stored_fields(tmp_path / "lora.gguf")["adapter.lora.alpha"][0]
    for name in {name.rpartition(".")[0] for name in lora}:
        a, b = lora[f"{name}.lora_a"], lora[f"{name}.lora_b"]
        change = a @ b.T if name == "token_embd.weight" else b @ a
        assert relative_error(alpha / b.shape[1] * change, after[name] - before[name]) < 1e-4, name


@needs("llama-debug")
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_llama_cpp_gives_the_adapted_logits_both_ways(tmp_path, family):
    model = adapted(source := tmp_path / "m.gguf", UNEVEN | {"target_modules": EVERY_LAYER}, family=family, **FLOATS)
    write_gguf_lora(model, tmp_path / "lora.gguf")
    ids, apart = llama_cpp_logits(source, tmp_path, "--lora", tmp_path / "lora.gguf")
    expected = model(ids).logits[0, -1].detach()
    assert relative_error(apart, expected) < 5e-3
    assert relative_error(llama_cpp_logits(export(model, source), tmp_path)[1], expected) < 5e-3


@pytest.mark.parametrize(
    ("options", "lora", "message"),
    [
        ({}, {"use_dora": True}, "cannot hold DoRA"),
        ({}, {"modules_to_save": ["norm"]}, "modules_to_save"),
        ({}, {"trainable_token_indices": [1]}, "trained token embeddings"),
        ({"family": "qwen2"}, {"bias": "all"}, "trained biases"),
        ({}, {"init_lora_weights": "pissa"}, "a change to the base"),
        ({"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}, "tied to each other"),
        ({"family": "gpt_neox"}, {}, "but not for gpt_neox"),
    ],
)
def test_what_a_gguf_lora_cannot_hold_is_refused_by_name(tmp_path, options, lora, message):
    model = peft.get_peft_model(tiny_model(**options), peft.LoraConfig(**{"target_modules": "all-linear"} | lora))
    with pytest.raises(QtrainError, match=message):
        write_gguf_lora(model, tmp_path / "lora.gguf")
    assert not list(tmp_path.iterdir())


def test_the_sources_types_metadata_and_untouched_tensors_are_kept(tmp_path):
    lora = {"target_modules": ["k_proj", "v_proj"]}
    model = adapted(source := tmp_path / "m.gguf", lora, tie_word_embeddings=True, attention_bias=True)
    before, after = stored_tensors(source), stored_tensors(path := export(model, source))
    assert [(name, kind) for name, (kind, _) in after.items()] == [(name, kind) for name, (kind, _) in before.items()]
    changed = {f"blk.{layer}.attn_{part}.weight" for layer in (0, 1) for part in "kv"}
    assert {name for name in before if before[name] != after[name]} == changed
    assert stored_fields(path) == stored_fields(source)
    assert logit_error(path, model) < 0.2 * logit_error(source, model)


def test_a_named_type_rounds_untouched_tensors_again_only_to_shrink_them(tmp_path):
    model = adapted(source := tmp_path / "m.gguf", {"target_modules": ["k_proj"]})
    after = stored_tensors(path := export(model, source, "q5_0"))
    assert after["blk.0.attn_q.weight"] == stored_tensors(source)["blk.0.attn_q.weight"]  # Q4_0
    assert {after[f"{name}.weight"][0] for name in ("token_embd", "blk.0.attn_k", "blk.0.attn_v")} == {"Q5_0"}
    assert stored_fields(path)["general.file_type"][0] == gguf.LlamaFileType.MOSTLY_Q5_0


def test_a_split_base_gives_one_file_with_a_head_of_its_own_and_the_new_template(tmp_path):
    dense = write_gguf(tmp_path / "m.gguf", parts=2, tie_word_embeddings=True)
    source, lora = tmp_path / "m-00001-of-00002.gguf", {"target_modules": ["embed_tokens", "q_proj"]}
    model = with_adapters(qtrain.load(source, device="cpu"), dense, **lora)[0].eval()
    path = export(model, source, "F16", tokenizer=tiny_tokenizer({"default": "one", "rag": "two"}))
    assert {kind for kind, _ in stored_tensors(path).values()} == {"F16", "F32"}
    assert "output.weight" in stored_tensors(path) and logit_error(path, model) < 3e-3
    assert GgufCheckpoint(path).tokenizer().chat_template == {"default": "one", "rag": "two"}


def test_without_llama_cpp_nothing_is_chosen_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    model = adapted(source := tmp_path / "m.gguf")
    with pytest.raises(QtrainError, match=r"only llama\.cpp's llama-quantize can write Q4_K_M.*leave out --gguf_type"):
        export(model, source, "Q4_K_M")
    export(model, source, "Q4_1", "some text")
    assert "Changing types without calibration" in caplog.text


def test_other_families_and_types_are_refused(tmp_path):
    model = adapted(source := tmp_path / "m.gguf")
    with pytest.raises(QtrainError, match="'IQ1_S' is not supported; choose from"):
        export(model, source, "IQ1_S")
    tiny_model("gpt2").save_pretrained(tmp_path / "dense")
    with pytest.raises(QtrainError, match=r"--format dense.* convert_hf_to_gguf\.py"):
        write_gguf_model(tiny_model("gpt2"), str(tmp_path / "dense"), tmp_path / "out", None, None, tiny_tokenizer())


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_new_codes_are_written_as_the_gguf_package_reads_them(kind, device):
    blocks = load_file(fixture_folder("gguf-blocks.safetensors"), device=str(device))
    form, planes = gguf_weight(kind, rows := blocks[f"{kind}.raw"])
    grid = form.grid(planes)
    assert torch.equal(with_codes(kind, rows, grid.codes), rows)
    codes = grid.nearest(blocks[f"{kind}.expected"].roll(1, 1)[..., None], grid.codes)
    assert (codes != grid.codes).float().mean() > 0.4
    read = gguf.dequantize(with_codes(kind, rows, codes).cpu().numpy(), gguf.GGMLQuantizationType[kind])
    assert relative_error(grid.values(codes)[..., 0], torch.from_numpy(read)) < 1e-6


def slightly_adapted(source):
    """By a small share of a step, so that rounding to the nearest would give the old codes back."""
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False, lora_alpha=1)
    return peft.get_peft_model(qtrain.load(source, device="cpu"), config)


def share_kept(path, source, model):
    """Of the change in one layer's weight, along that change."""
    new, old = (
        qtrain.load(file, device="cpu").model.layers[0].self_attn.q_proj.dequantize() for file in (path, source)
    )
    change = qtrain.merge(model).model.layers[0].self_attn.q_proj.weight.detach() - old
    return float(((new - old) * change).sum() / change.square().sum())


@pytest.mark.parametrize("kind", [None, pytest.param("Q4_K_M", marks=needs("llama-quantize"))])
def test_k_quants_keep_a_small_update_and_their_own_need_no_llama_cpp(tmp_path, monkeypatch, kind):
    if kind is None:
        monkeypatch.setenv("PATH", str(tmp_path))
    model = slightly_adapted(source := fixture_folder("gguf-q4_k_m") / "tiny-Q4_K_M.gguf")
    write_gguf_model(model, str(source), path := tmp_path / "out.gguf", kind, None)
    before, after = stored_tensors(source), stored_tensors(path)
    assert all(after[name][0] == own for name, (own, _) in before.items())
    assert sum(after[name] != before[name] for name in before) == 5
    assert share_kept(path, source, model) > 0.8
    assert list(tmp_path.iterdir()) == [path]


def test_calibration_adds_less_noise_than_stochastic_rounding(tmp_path, caplog):
    write_gguf(source := tmp_path / "m.gguf", kinds={"output": "F32"}, kind="Q4_0")
    model, text = slightly_adapted(source), " ".join(map(str, range(300)))
    ids = torch.tensor([GgufCheckpoint(source).tokenizer().encode(text)[300:500]])
    stochastic = logit_error(export(model, source), model, ids)
    assert "Rounding stochastically" in caplog.text
    assert logit_error(export(model, source, None, text), model, ids) < 0.6 * stochastic
    with pytest.raises(QtrainError, match="128 inputs, which 5 tokens of calibration cannot all measure"):
        export(model, source, None, "short")


@needs("llama-imatrix")
def test_calibration_text_reaches_llama_quantize(tmp_path):
    model = adapted(source := tmp_path / "m.gguf", **FLOATS | WIDE)
    plain = stored_tensors(export(model, source, "Q4_K_M"))["blk.0.attn_q.weight"]
    calibrated = stored_tensors(path := export(model, source, "Q4_K_M", "A short text."))["blk.0.attn_q.weight"]
    assert plain[0] == calibrated[0] == "Q4_K" and plain != calibrated
    assert logit_error(path, model) < 0.5 * logit_error(source, model)
