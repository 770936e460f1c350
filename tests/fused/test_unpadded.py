"""Padding is dropped before the decoder, and nothing but its own outputs shows it."""

import gc

import pytest
import torch
from torch.utils._pytree import tree_map

import qtrain
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.fused.mix import INT8
from qtrain.fused.model_pass import Pass
from qtrain.model_parts import language_model_of
from qtrain.training.planning import set_checkpointing
from support.models import assert_as_dense, assert_same_gradients, loss_and_gradients, random_ids, twins, with_adapters

MASK = torch.tensor([[0] * 9 + [1] * 11, [1] * 20, [1] * 4 + [0] * 16, [0] * 3 + [1] * 6 + [0] * 11])


def padded(mask=MASK):
    ids = random_ids(*mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.cumsum(1) < 2, -100)}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_layers_see_only_the_real_tokens(family, checkpointing, shapes, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, family, device=device))
    set_checkpointing(qtrain.optimize(model, cuda_graphs=False), checkpointing)
    assert_as_dense(model, dense, **padded())
    assert shapes == {(1, MASK.sum().item())}


@pytest.mark.parametrize(
    "positions", [(MASK.cumsum(1) - 1).clamp(min=0), 3 * torch.arange(20)[None]], ids=["own", "shared"]
)
def test_the_callers_positions_and_embeddings(positions, tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    inputs, gradients = padded(), []
    for each in (qtrain.optimize(model), dense):
        embeddings = each.get_input_embeddings()(inputs["input_ids"]).requires_grad_()
        given = inputs | {"input_ids": None, "inputs_embeds": embeddings, "position_ids": positions}
        gradients += torch.autograd.grad(each(**given).loss, embeddings)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("return_dict", [False, True])
@pytest.mark.parametrize("hidden_states", [False, True])
def test_outputs_have_the_batchs_shape(return_dict, hidden_states, shapes, tmp_path):
    model, dense = twins(tmp_path)
    inputs = {"input_ids": random_ids(4, 20), "attention_mask": MASK, "use_cache": False, "return_dict": return_dict}
    own, expected = (
        each.model(**inputs, output_hidden_states=hidden_states) for each in (qtrain.optimize(model), dense)
    )
    assert type(own) is type(expected) and (MASK.shape in shapes) == hidden_states
    torch.testing.assert_close(
        *(tree_map(lambda x: x[MASK == 1], each[:]) for each in (own, expected)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("goes_backward", [False, True])
def test_no_pass_outlives_its_loss(goes_backward, tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path))[0])
    MemoryPlan(0, 2, 0, tile=8).apply(engine := engine_of(model))
    loss = model(**padded()).loss
    if goes_backward:
        loss.backward()
    del loss
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Pass and each.state is engine]


def test_rope_scales_by_the_padded_length_as_in_the_stock_model(shapes, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, dense = with_adapters(*twins(tmp_path, rope_parameters=rope, max_position_embeddings=12))
    assert_as_dense(qtrain.optimize(model), dense, **padded(MASK[2:]))
    assert shapes == {(1, 11)}


def test_padding_that_has_a_label_is_kept(shapes, tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    inputs = padded(MASK[1:3])
    inputs["labels"][1, :8] = inputs["input_ids"][1, :8]
    expected = loss_and_gradients(dense, **inputs | {"attention_mask": None})
    assert_same_gradients(loss_and_gradients(qtrain.optimize(model), **inputs), expected)
    assert shapes == {(1, 27)}


@pytest.mark.parametrize("path", ["embed_tokens", "layers.1", "layers.0.mlp.up_proj.lora_A.default", "norm"])
@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_a_hook_sees_the_rows(path, tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    by_row = torch.arange(1.0, 5.0)[:, None, None]
    for each in (qtrain.optimize(model), dense):
        language_model_of(each).model.get_submodule(path).register_forward_hook(lambda _, __, out: out * by_row)
    assert_as_dense(model, dense, **padded())


def test_a_little_padding_stays(shapes, tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    assert_as_dense(qtrain.optimize(model), dense, **padded(torch.tensor([[1] * 20, [1] * 18 + [0] * 2])))
    assert shapes == {(2, 20)}


def test_a_batch_of_nothing_but_padding(tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path))[0])
    loss, gradients = loss_and_gradients(model, **padded(MASK * 0))
    assert loss == 0 and not any(gradient.any() for gradient in gradients.values())


def test_auto_and_a_budget_take_the_one_row(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 2.0)
    model = qtrain.optimize(with_adapters(*twins(tmp_path))[0], "auto", memory_gib=1)
    loss_and_gradients(model, **padded())
    assert engine_of(model).mix == INT8 and MASK.shape not in shapes
