"""`optimize(memory_gib=...)` in a user's own loop."""

import copy
import math
import operator
import warnings

import peft
import pytest
import torch

import qtrain
from qtrain.engine import budget
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import GIB, MemoryPlan
from qtrain.fused.stock import stock_class
from qtrain.model_parts import ModelParts
from support.models import assert_same_gradients, loss_and_gradients, random_ids, tiny_model, twins, with_adapters

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # checkpointing's name in transformers 5.17


def recomputed(model):
    return sum(bool(layer.recomputation) for layer in engine_of(model).layers)


def gib_for(model, plan, tokens):
    return plan.peak(engine_of(qtrain.optimize(model)).estimate_memory(tokens)) / GIB


def saved_bytes(model, ids):
    storages = {}

    def note(tensor):
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        model(input_ids=ids, labels=ids)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_each_batch_recomputes_as_few_layers_as_fit(family, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, family, device=device, num_hidden_layers=4))
    qtrain.optimize(model, memory_gib=gib_for(model, MemoryPlan(0, 2, 2), 256))
    for length, count in [(128, 2), (20, 0), (128, 2), (96, 1)]:
        ids = random_ids(2, length)
        assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))
        assert recomputed(model) == count


def renew(layers, index):
    stock = stock_class(type(old := layers[index]))
    layers[index] = stock(old.self_attn.config, index)
    layers[index]._modules.update(old._modules)


@pytest.mark.parametrize("change", [operator.delitem, renew])
@pytest.mark.parametrize("has_trained", [False, True])
def test_a_budget_follows_the_layers_that_the_model_has_now(change, has_trained, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, num_hidden_layers=4))
    qtrain.optimize(model, memory_gib=gib_for(model, MemoryPlan(0, 3, 1), 256))
    if has_trained:
        loss_and_gradients(model, input_ids=random_ids())
    for each in (model, dense):
        change(layers := ModelParts.of(each).layer_list, 0)
    ids = random_ids(2, 128)
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))
    assert recomputed(model) == 2 and len(engine_of(model).estimate_memory(256).layers) == len(layers)


def test_a_budget_needs_a_layer_that_was_optimized(tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path, num_hidden_layers=1))[0], memory_gib=1)
    renew(ModelParts.of(model).layer_list, 0)
    with pytest.raises(qtrain.QtrainError, match="every layer came after optimize"):
        loss_and_gradients(model, input_ids=random_ids())


def test_passes_under_different_plans_share_one_backward_pass(tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    qtrain.optimize(model, memory_gib=gib_for(model, MemoryPlan(0, 1, 1), 256))
    batches, gradients = [random_ids(2, 128), random_ids(2, 20)], []
    for each in (model, dense):
        loss = sum(each(input_ids=ids, labels=ids).loss for ids in batches)
        gradients.append(torch.autograd.grad(loss, [weight for weight in each.parameters() if weight.requires_grad]))
    torch.testing.assert_close(*gradients)


def test_a_budget_overrules_gradient_checkpointing_until_it_is_lifted(tmp_path):
    model, ids = qtrain.optimize(with_adapters(*twins(tmp_path))[0]), random_ids()
    model.enable_input_require_grads()
    kept = saved_bytes(model, ids)
    model.gradient_checkpointing_enable()
    checkpointed = saved_bytes(model, ids)
    assert checkpointed < kept == saved_bytes(qtrain.optimize(model, memory_gib=math.inf), ids)
    assert saved_bytes(qtrain.optimize(model), ids) == checkpointed


def test_a_batch_that_cannot_fit_warns_once_and_runs_in_the_least_memory(tmp_path, monkeypatch):
    model, dense = with_adapters(*twins(tmp_path))
    qtrain.optimize(model, memory_gib=1e-6)
    with pytest.warns(UserWarning, match="34 tokens needs .* but memory_gib is 1e-06"):
        loss_and_gradients(model, input_ids=random_ids())
    with warnings.catch_warnings(action="error"):
        ids = random_ids(2, 30)
        assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))
    assert recomputed(model) == 2 and recomputed(qtrain.optimize(model)) == 0

    monkeypatch.setattr(budget, "free_bytes", lambda *_: 1000)
    with pytest.warns(UserWarning, match="only 0.00 GiB is free"):
        loss_and_gradients(qtrain.optimize(model, memory_gib=math.inf), input_ids=ids)


def test_measuring_changes_no_dropout_mask_and_no_outlier(tmp_path):
    model, ids, results = with_adapters(*twins(tmp_path), lora_dropout=0.3)[0], random_ids(), []
    for each, gib in [(copy.deepcopy(model), None), (model, math.inf)]:
        qtrain.optimize(each, "int8", gib)
        torch.manual_seed(1)
        results.append(loss_and_gradients(each, input_ids=ids))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_move_leaves_the_plan_until_the_next_pass(tmp_path):
    model = with_adapters(*twins(tmp_path))[0]
    qtrain.optimize(model, memory_gib=gib_for(model, MemoryPlan(0, 1, 1), 256))
    for _ in range(2):
        loss_and_gradients(model, input_ids=random_ids(2, 128))
        assert recomputed(model) == 1
        engine_of(model).release_constants()
        assert recomputed(model) == 0


def test_a_copy_follows_the_budget_on_its_own(tmp_path):
    model = with_adapters(*twins(tmp_path))[0]
    loss_and_gradients(
        qtrain.optimize(model, memory_gib=gib_for(model, MemoryPlan(0, 1, 1), 256)), input_ids=random_ids()
    )
    loss_and_gradients(twin := copy.deepcopy(model), input_ids=random_ids(2, 128))
    assert (recomputed(model), recomputed(twin)) == (0, 1)


@pytest.mark.parametrize("gib", [0, -1, math.nan, "8"])
def test_a_budget_that_is_no_size_is_refused(gib):
    with pytest.raises(qtrain.QtrainError, match="must be a positive number"):
        qtrain.optimize(tiny_model(), memory_gib=gib)


def test_a_model_on_the_plain_path_takes_no_budget():
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(qtrain.QtrainError, match="memory_gib needs a fused model, but it learns a prompt"):
        qtrain.optimize(peft.get_peft_model(tiny_model(), prompt), memory_gib=8)
