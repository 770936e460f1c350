import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import qtrain
from qtrain import QtrainError
from qtrain.export.narrowing import narrowed
from support.compare import relative_error
from support.models import MIXED_GROUP, random_ids, tiny_model, trained, twins, with_adapters


def logits(model, ids):
    with torch.no_grad():
        return model(ids).logits


def reloaded(model, folder):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def test_gives_a_stock_model_and_leaves_the_source_alone(tmp_path):
    model, dense = with_adapters(*twins(tmp_path / "base", layouts=MIXED_GROUP))
    merged, ids = qtrain.merge(qtrain.optimize(model)), random_ids()
    assert {type(module) for module in merged.modules()} == {type(module) for module in tiny_model().modules()}
    assert relative_error(logits(reloaded(merged, tmp_path / "merged"), ids), logits(dense, ids)) < 1e-5

    for parameter in merged.parameters():
        parameter.data.zero_()
    assert relative_error(logits(model, ids), logits(dense, ids)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_small_update_is_added_in_float32_and_rounded_once(dtype, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, dtype=torch.bfloat16), lora_alpha=0.01)
    base = dense.base_model.model.model.layers[0].mlp.up_proj.weight.clone()
    expected = narrowed(dense.merge_and_unload().model.layers[0].mlp.up_proj.weight, dtype)
    assert torch.equal(qtrain.merge(model, dtype).model.layers[0].mlp.up_proj.weight, expected)
    assert not torch.equal(expected, base.to(dtype))
    assert qtrain.merge(model).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [5, 6]}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_tied_embeddings(options, stays_tied, tmp_path):
    model, _ = with_adapters(*twins(tmp_path / "base", tie_word_embeddings=True), **options)
    merged, ids = reloaded(qtrain.merge(model), tmp_path / "merged"), torch.arange(10)[None]
    assert merged.config.tie_word_embeddings == stays_tied
    assert relative_error(logits(merged, ids), logits(model, ids)) < 1e-5


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_gpt2s_transposed_layers(quantize, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "base")
    base = qtrain.load(tmp_path / "base", quantize, device="cpu")
    model, ids = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")), random_ids()
    for parameter in trained(model).values():
        parameter.data.normal_(0, 0.05)
    assert relative_error(logits(reloaded(qtrain.merge(model), tmp_path / "merged"), ids), logits(model, ids)) < 1e-5


def test_a_disabled_adapter_is_left_out(tmp_path):
    model, _ = with_adapters(*twins(tmp_path), modules_to_save=["lm_head"], trainable_token_indices=list(range(256)))
    ids = random_ids()
    with model.disable_adapter():
        assert relative_error(logits(qtrain.merge(model), ids), logits(model, ids)) < 1e-5


def test_a_learned_prompt_is_refused(tmp_path):
    model = peft.get_peft_model(
        twins(tmp_path)[0], peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(QtrainError, match="cannot be merged"):
        qtrain.merge(model)


def test_nested_adapters_are_all_merged(tmp_path):
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["q_proj"]), mixed=True)
    model.add_adapter("other", peft.LoHaConfig(target_modules=["q_proj"]))
    model.set_adapter(["default", "other"])
    for parameter in trained(model).values():
        parameter.data.normal_(0, 0.2)
    ids = random_ids()
    assert relative_error(logits(qtrain.merge(model), ids), logits(model, ids)) < 1e-5


def test_an_adapter_bias_with_no_place_is_refused(tmp_path):
    with pytest.warns(peft.utils.warning.PeftWarning):
        model, _ = with_adapters(*twins(tmp_path), lora_bias=True)
    with pytest.raises(QtrainError, match="q_proj: PEFT cannot merge"):
        qtrain.merge(model)


@pytest.mark.parametrize(
    ("targets", "stays_tied"), [(["q_proj"], True), (["embed_tokens"], False), (["lm_head"], False)]
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_packed_embedding_that_is_also_the_head(targets, stays_tied, device, tmp_path):
    from support.gguf_files import write_gguf  # skips without the gguf package

    write_gguf(path := tmp_path / "model.gguf", tie_word_embeddings=True)
    model = peft.get_peft_model(qtrain.load(path, None, "float32", device), peft.LoraConfig(target_modules=targets))
    for parameter in trained(model).values():
        parameter.data.normal_(0, 0.05)
    merged, ids = reloaded(qtrain.merge(model), tmp_path / "merged"), random_ids()
    assert merged.config.tie_word_embeddings == stays_tied
    assert relative_error(logits(merged, ids), logits(model, ids.to(device))) < 1e-4
