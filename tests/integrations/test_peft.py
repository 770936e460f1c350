"""Plain PEFT and transformers over a quantized base, judged by the same code over a dense twin."""

import copy
from itertools import product

import peft
import pytest
import torch
from transformers import Trainer, TrainingArguments

import qtrain
from qtrain import QtrainError
from support.cases import only
from support.compare import relative_error
from support.models import (
    assert_same_gradients,
    loss_and_gradients,
    random_ids,
    tiny_model,
    trained,
    twins,
    with_adapters,
)

VARIANTS = {
    "lora": {},
    "rslora": {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
    "dora": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
    "head_and_embedding": {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
    "token_rows": {"trainable_token_indices": {"embed_tokens": list(range(3, 256)), "lm_head": [5, 9]}},
    "biases": {"bias": "all"},
    "lora_bias": {"lora_bias": True, "target_modules": ["q_proj", "v_proj"]},
}


@pytest.mark.parametrize(
    ("variant", "optimized"),
    only(
        [*product(VARIANTS, [True]), *product(["lora", "dora", "head_and_embedding"], [False])],
        product(VARIANTS, [False, True]),
    ),
)
@pytest.mark.filterwarnings("ignore:qtrain.optimize left", "ignore:Setting `save_embedding_layers`")
def test_trains_saves_reloads_and_merges(variant, optimized, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path / "base", "qwen2", device=device), **VARIANTS[variant])
    model, ids = qtrain.optimize(model) if optimized else model, random_ids()
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))

    model.save_pretrained(tmp_path / "adapter")
    base = qtrain.load(tmp_path / "base", dtype=torch.float32, device=device)
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    with torch.no_grad():
        for other in (reloaded, qtrain.merge(model)):
            assert relative_error(other(ids.to(device)).logits, dense(ids).logits) < 1e-5


def test_dropout_on_the_plain_path(tmp_path):
    results, ids = [], random_ids()
    for model in with_adapters(*twins(tmp_path), lora_dropout=0.3):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, input_ids=ids))
    assert_same_gradients(*results)


def test_adapters_are_float32_over_a_16_bit_base(tmp_path):
    model, _ = with_adapters(*twins(tmp_path, dtype=torch.float16))
    assert {parameter.dtype for parameter in trained(model).values()} == {torch.float32}


@pytest.mark.parametrize("optimized", [False, True])
def test_transformers_trainer(optimized, tmp_path):
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(17) < n, -100)} for n, ids in enumerate(random_ids(8))
    ]
    model, dense = with_adapters(*twins(tmp_path / "base"))
    results = []
    for candidate in (qtrain.optimize(model) if optimized else model, dense):
        arguments = TrainingArguments(
            tmp_path / "run",
            use_cpu=True,
            optim="sgd",
            learning_rate=0.1,
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            save_steps=2,
            report_to=[],
        )
        trainer = Trainer(candidate, arguments, train_dataset=rows, eval_dataset=rows)
        results.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
    assert results[0] == pytest.approx(results[1], rel=1e-5)
    for name, parameter in trained(dense).items():
        assert relative_error(model.get_parameter(name).detach(), parameter.detach()) < 1e-5


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("operation", ["merge_and_unload", "merge_adapter"])
def test_pefts_own_merging_raises_and_changes_nothing(dora, safe_merge, operation, tmp_path):
    model, dense = with_adapters(*twins(tmp_path), use_dora=dora)
    with pytest.raises(QtrainError, match=r"qtrain\.merge\(model\)"):
        getattr(model, operation)(safe_merge=safe_merge)
    ids = random_ids()
    torch.testing.assert_close(model(ids).logits, dense(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("rounding", "config"),
    [
        ({"layers.0": None, "*": "int8"}, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)),
        ("int8", peft.LoraConfig(target_modules=["embed_tokens", "v_proj"], init_lora_weights=False)),
        ("int8", peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["embed_tokens"])),
        ({"layers.0": None, "*": "int8"}, peft.LoHaConfig(target_modules=["v_proj"], init_weights=False)),
    ],
    ids=["dense first block", "embedding", "saved embedding", "another method"],
)
@pytest.mark.parametrize("operation", ["merge_and_unload", "merge_adapter"])
def test_pefts_own_merging_leaves_the_dense_layers_before_untouched(rounding, config, operation, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    original = peft.get_peft_model(qtrain.load(tmp_path, rounding, device="cpu"), copy.deepcopy(config))
    before = copy.deepcopy(original.state_dict())
    for model in (original, copy.deepcopy(original)):
        with pytest.raises(QtrainError, match=r"qtrain\.merge\(model\)"):
            getattr(model, operation)()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_pefts_own_merging_works_where_only_dense_layers_have_adapters(tmp_path):
    model, dense = with_adapters(*twins(tmp_path), target_modules=["lm_head"])
    assert "merge_and_unload" not in vars(dense.base_model)
    ids = random_ids()
    torch.testing.assert_close(model.merge_and_unload()(ids).logits, dense(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("initialisation", ["pissa", "pissa_niter_2", "olora"])
def test_initialisations_that_rewrite_the_base_raise(initialisation, tmp_path):
    with pytest.raises(QtrainError, match="init_lora_weights"):
        with_adapters(*twins(tmp_path), init_lora_weights=initialisation)


def test_a_quantized_layer_cannot_be_trained_in_full(tmp_path):
    with pytest.raises(QtrainError, match="quantized layer is frozen"):
        with_adapters(*twins(tmp_path), target_modules=["q_proj"], modules_to_save=["down_proj"])


def test_prepare_model_for_kbit_training_does_no_harm(tmp_path):
    model, dense = twins(tmp_path, dtype=torch.float16)
    layer = peft.prepare_model_for_kbit_training(model).model.layers[0].mlp.up_proj
    assert torch.equal(layer.dequantize(torch.float32), dense.model.layers[0].mlp.up_proj.weight)


def test_transformers_own_adapter_methods(tmp_path):
    model, _ = twins(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
