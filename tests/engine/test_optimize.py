"""An optimized model is still a PEFT model and a transformers model."""

import copy
import warnings

import peft
import pytest
import torch

import qtrain
from qtrain import QtrainError
from support.models import assert_same_gradients, loss_and_gradients, random_ids, twins, with_adapters


@pytest.fixture
def models(tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    return qtrain.optimize(model), dense


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def add_second_adapter(models):
    for model in models:
        torch.manual_seed(1)
        model.add_adapter(
            "second", peft.LoraConfig(r=3, target_modules=["k_proj", "down_proj"], init_lora_weights=False)
        )


def test_keeps_names_and_classes_and_touches_no_other_model(tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    before = list(model.state_dict()), [type(module).__name__ for module in model.modules()]
    with warnings.catch_warnings(action="error"):
        assert qtrain.optimize(qtrain.optimize(model)) is model
    assert (list(model.state_dict()), [type(module).__name__ for module in model.modules()]) == before
    assert dense(input_ids=(ids := random_ids()), labels=ids).logits is not None


def test_training_calls_no_stock_projection(models, monkeypatch):
    monkeypatch.setattr(qtrain.QuantLinear, "forward", None)
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", None)
    assert loss_and_gradients(copy.deepcopy(models[0]), input_ids=random_ids())[0] > 0


def test_disable_adapter(models):
    model, dense = models
    ids = random_ids()
    with model.disable_adapter(), dense.disable_adapter():
        assert_close(base := model(ids).logits, dense(ids).logits)
    assert_close(model(ids).logits, dense(ids).logits)
    assert not torch.allclose(model(ids).logits, base, atol=0.01)


@pytest.mark.parametrize("active", [["second"], ["default", "second"]])
def test_switching_and_stacking_adapters(models, active):
    add_second_adapter(models)
    for model in models:
        model.base_model.set_adapter(active)
    ids = random_ids()
    assert_same_gradients(*(loss_and_gradients(model, input_ids=ids) for model in models))


def test_a_batch_of_mixed_adapters(models):
    add_second_adapter(models)
    ids = random_ids(3)
    assert_close(*(model.eval()(ids, adapter_names=["second", "__base__", "default"]).logits for model in models))


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_with_left_padding(use_cache, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, device=device))
    ids, mask = random_ids(2, 4), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    options = {"max_new_tokens": 6, "do_sample": False, "use_cache": use_cache, "pad_token_id": 0}
    actual = qtrain.optimize(model).eval().generate(ids.to(device), attention_mask=mask.to(device), **options)
    assert torch.equal(actual.cpu(), dense.eval().generate(ids, attention_mask=mask, **options))


def test_outputs_other_than_the_loss(models):
    ids = random_ids()
    embeddings = models[1].get_input_embeddings()(ids)
    with torch.no_grad():
        actual, expected = (
            model(inputs_embeds=embeddings, labels=ids, output_hidden_states=True, use_cache=False) for model in models
        )
        assert_close(actual.to_tuple(), expected.to_tuple())
        assert_close(models[0](ids, logits_to_keep=2, return_dict=False), (expected.logits[:, -2:],))
    assert models[0](input_ids=ids, labels=ids).logits is None


@pytest.mark.parametrize("name", ["self_attn.v_proj", "post_attention_layernorm", "mlp", "self_attn"])
def test_a_users_hook_still_runs(models, name):
    def doubled(module, args, out):
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    for model in models:
        model.get_submodule(f"base_model.model.model.layers.1.{name}").register_forward_hook(doubled)
    ids = random_ids()
    assert_same_gradients(*(loss_and_gradients(model, input_ids=ids) for model in models))


@pytest.mark.parametrize("name", ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_hook_gets_its_input_contiguous(models, name):
    seen, model = [], models[0]
    hooked = model.get_submodule(f"base_model.model.model.layers.1.{name}")
    hooked.register_forward_pre_hook(lambda _, args: seen.append(args[0].is_contiguous()))
    loss_and_gradients(model, input_ids=random_ids())
    assert seen == [True]


def test_what_stays_unfused_is_said_once(tmp_path):
    model, _ = with_adapters(*twins(tmp_path), use_dora=True, modules_to_save=["input_layernorm"])
    with pytest.warns(UserWarning, match="DoRA.*trained norms") as caught:
        loss_and_gradients(qtrain.optimize(model), input_ids=random_ids())
    assert len(caught) == 1


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_a_llama_with_another_activation(activation, tmp_path):
    (model, dense), ids = with_adapters(*twins(tmp_path, hidden_act=activation)), random_ids()
    assert_same_gradients(*(loss_and_gradients(each, input_ids=ids) for each in (qtrain.optimize(model), dense)))


def test_attention_dropout_is_left_to_transformers(tmp_path):
    (model, dense), ids, results = with_adapters(*twins(tmp_path, attention_dropout=0.5)), random_ids(), []
    with pytest.warns(UserWarning, match="plain path: attention, because of attention dropout"):
        qtrain.optimize(model)
    for each in (model, dense):
        torch.manual_seed(1)
        results.append(loss_and_gradients(each, input_ids=ids))
    assert_same_gradients(*results)


def test_bad_arguments_are_refused(models):
    with pytest.raises(QtrainError, match="compute is 'fast'"):
        qtrain.optimize(models[0], compute="fast")
    with pytest.raises(QtrainError, match="expected a transformers or PEFT model"):
        qtrain.optimize(torch.nn.Linear(1, 1))


def test_a_custom_loss_and_a_hook_on_the_backbone_are_honoured(models):
    ids, calls = random_ids(), []
    hook = models[0].get_base_model().model.register_forward_hook(lambda *_: calls.append(1))
    models[0](ids)
    hook.remove()
    assert calls == [1]
    for model in models:
        model.get_base_model().loss_function = lambda logits, **_: logits.square().mean()
    assert_same_gradients(*(loss_and_gradients(model, input_ids=ids) for model in models))


def test_the_vocabulary_can_be_resized_afterwards(models):
    for model in models:
        model.resize_token_embeddings(280)
    ids = random_ids()
    assert_same_gradients(*(loss_and_gradients(model, input_ids=ids) for model in models))
