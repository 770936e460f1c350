"""A replay follows every change to the model."""

import pytest
import torch

from qtrain import QtrainError
from qtrain.engine.engine import engine_of
from qtrain.model_parts import language_model_of
from support.compare import relative_error
from support.models import (
    trained,
    twins,
    with_adapters,
)
from support.replays import batch, learned, plain, unreplayed, warm, with_a_reference


def up_of(model):
    return language_model_of(model).model.layers[1].mlp.up_proj


def replace_a_weight(model):
    up_of(model).lora_B.default.weight = torch.nn.Parameter(3 * up_of(model).lora_B.default.weight.detach())


def replace_its_data(model):
    up_of(model).lora_B.default.weight.data = 3 * up_of(model).lora_B.default.weight.data


def replace_a_buffer(model):
    language_model_of(model).model.rotary_emb.inv_freq = language_model_of(model).model.rotary_emb.inv_freq / 7


CHANGES = {
    "a weight": replace_a_weight,
    "its data": replace_its_data,
    "a buffer": replace_a_buffer,
    "a scale": lambda model: up_of(model).scale_layer(3.0),
    "frozen": lambda model: up_of(model).lora_A.default.weight.requires_grad_(False),
    "a hook": lambda model: up_of(model).register_forward_hook(lambda _, __, out: 2 * out),
    "a setting": lambda model: setattr(language_model_of(model).model.norm, "variance_epsilon", 9.0),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.sampled
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_takes_effect(change, build):
    model, dense = build()
    for each in (warm(model), dense):
        change(each)
    for _ in range(3):
        inputs, results = batch(20, 9), []
        for each in (model, dense):
            loss = each(**{name: x.to(each.device) for name, x in inputs.items()}).loss
            grads = torch.autograd.grad(loss, list(trained(each).values()), materialize_grads=True)
            results.append(torch.cat([grad.flatten().cpu() for grad in grads]))
        assert relative_error(*results) < 1e-4


def test_a_replay_that_was_launched_before_a_change_was_noticed_leaves_no_trace(build, replayed):
    def loop(model, inputs):
        for _ in range(3):
            plain(model, inputs)
        up_of(model).scale_layer(1.5)

    model = build(lora_dropout=0.3)[0]
    assert relative_error(*(learned(each, loop) for each in (unreplayed(model), model))) < 1e-4
    assert replayed.launched.call_count > replayed.call_count > 0


def test_a_policy_and_its_reference_are_launched_in_turn_until_that_fails(build, replayed):
    def loop(model, inputs):
        for _ in range(4):
            with_a_reference(model, inputs)
        own = model(**inputs | {"labels": None}).logits
        with torch.no_grad():  # where the reference is due
            again = model(**inputs | {"labels": None}).logits
        assert relative_error(again, own.detach()) < 1e-5

    model = build()[0]
    assert relative_error(*(learned(each, loop, steps=1) for each in (unreplayed(model), model))) < 1e-4
    assert (replayed.call_count, replayed.launched.call_count) == (7, 8)


def test_a_hook_that_comes_between_replays_sees_the_rows_once(build):
    model, shapes = warm(build()[0]), []
    up_of(model).register_forward_hook(lambda _, args, __: shapes.append(args[0].shape[:2]))
    plain(model, batch(20, 9))
    assert shapes == [(2, 20)]


def test_a_token_that_is_added_between_replays_is_found(build):
    model = warm(build()[0])
    model.resize_token_embeddings(size := model.config.vocab_size + 64, mean_resizing=False)
    inputs = batch(20, 9)
    inputs["input_ids"][0, 3] = size - 1
    assert relative_error(*(each(**inputs).loss.detach() for each in (model, unreplayed(model)))) < 1e-5


def test_changes_that_recur_waste_few_replays_and_count_no_pass_twice(build, replayed):
    model = warm(build()[0])
    engine = engine_of(model)
    engine.compute, engine.tuner.is_due = "auto", False
    for factor in [2.0, 0.5] * 5:
        up_of(model).scale_layer(factor)
        for _ in range(3):
            plain(model, batch(20, 9))
    assert engine.tuner.passes == 30
    assert (replayed.call_count, replayed.launched.call_count) == (30, 32)


def test_8_bits_follow_a_base_that_is_loaded_again(build, tmp_path):
    model = warm(build(compute="int8")[0])
    model.load_state_dict(with_adapters(*twins(tmp_path / "other"))[0].state_dict())
    assert relative_error(*(learned(each, plain) for each in (unreplayed(model), model))) < 0.02


def test_a_backward_pass_refuses_weights_that_have_moved_or_changed(build):
    model = warm(build()[0])
    loss = model(**batch(20, 9)).loss
    with torch.no_grad():
        up_of(model).lora_B.default.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = model(**batch(20, 9)).loss
    replace_its_data(model)
    with pytest.raises(QtrainError, match="moved or cast"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
def test_checkpointing_may_be_turned_off_and_on_at_each_step_as_in_dpo(build, replayed):
    def loop(model, inputs):
        model.gradient_checkpointing_disable()
        model.gradient_checkpointing_enable()
        plain(model, inputs)

    learned(build()[0], loop)
    assert replayed.call_count == 3
