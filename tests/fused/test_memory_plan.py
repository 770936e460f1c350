import pytest
import torch

import qtrain
from qtrain.errors import QtrainError
from qtrain.fused.footprint import Footprint
from qtrain.fused.memory_plan import GIB, MemoryPlan, choose_plan
from qtrain.fused.optimize import language_model_of
from support.models import MIXED_GROUP, assert_same_gradients, loss_and_gradients, random_ids, twins, with_adapters


def planned(model, plan, compute="exact"):
    plan.apply(language_model_of(qtrain.optimize(model, compute)))
    return model


@pytest.mark.parametrize(
    "plan",
    [MemoryPlan(0, 3, 0), MemoryPlan(0, 2, 1, tile=5), MemoryPlan(3, 0, 0, tile=5), MemoryPlan(1, 1, 1)],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["down_proj"]},
        {"layers_to_transform": [1], "target_modules": ["v_proj"]},
        {"use_dora": True},
    ],
)
@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_every_plan_gives_a_dense_models_gradients(plan, options, device, tmp_path):
    if plan.parked and device.type != "cuda":
        pytest.skip("parking needs a CUDA device")
    model, dense = with_adapters(*twins(tmp_path, "qwen3", MIXED_GROUP, device, num_hidden_layers=3), **options)
    planned(model, plan)(input_ids=random_ids().to(device))  # a pass that never runs backward
    for length in (11, 7, 20):
        ids = random_ids(2, length)
        assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))


@pytest.mark.parametrize("compute", ["exact", "int8"])
def test_recomputing_meets_the_same_dropout_and_autocast(compute, device, tmp_path):
    model, ids, results = with_adapters(*twins(tmp_path, device=device), lora_dropout=0.3)[0], random_ids(), []
    for plan in (MemoryPlan(0, 0, 2), MemoryPlan(0, 2, 0)):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16):
            loss = planned(model, plan, compute)(input_ids=ids.to(device), labels=ids.to(device)).loss
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        results.append((torch.autograd.grad(loss, parameters), torch.rand(1, device=device)))
    torch.testing.assert_close(*results)


def test_down_projs_product_is_not_repeated(tmp_path):
    model, ids, shapes = with_adapters(*twins(tmp_path))[0], random_ids(1, 8), []

    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten.addmm_.default, torch.ops.aten.mm.default):
                shapes.append(tuple(args[-1].shape))
            return function(*args, **kwargs or {})

    with Products():
        loss_and_gradients(planned(model, MemoryPlan(0, 2, 0)), input_ids=ids)
    down, gate_up = (96, 64), (128, 192)  # gate_up's has rows for LoRA
    assert (shapes.count(down), shapes.count(gate_up)) == (2, 4)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("compute", ["exact", "int8"])
def test_the_footprint_bounds_what_a_layer_saves(family, compute, tmp_path):
    def saved_bytes(layers, tokens):
        model = with_adapters(*twins(tmp_path, family, num_hidden_layers=layers, intermediate_size=256), r=1)[0]
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = qtrain.optimize(model, compute)(input_ids=random_ids(1, tokens))
        assert output.logits.requires_grad
        return sum(storages.values()), Footprint.of(language_model_of(model), tokens, is_all_fused=True)

    sizes = {(layers, tokens): saved_bytes(layers, tokens)[0] for layers in (1, 2) for tokens in (8, 16)}
    per_token = (sizes[2, 16] - sizes[1, 16] - sizes[2, 8] + sizes[1, 8]) / 8
    footprint = saved_bytes(1, 8)[1]
    assert 0.8 < per_token / (footprint.attention_saved + footprint.mlp_saved) < 1.02


def test_a_shrinking_budget_gives_ever_leaner_plans_and_then_advice(device, tmp_path):
    base = language_model_of(qtrain.optimize(with_adapters(*twins(tmp_path, device=device, num_hidden_layers=6))[0]))
    footprint = Footprint.of(base, 16384, is_all_fused=True)
    plans = [choose_plan(base, footprint, None, least=False)]
    with pytest.raises(QtrainError, match=r"16384 tokens needs at least .* memory_gib is .* Lower batch_size"):
        while True:
            budget = plans[-1].peak(footprint) - 1
            plans.append(choose_plan(base, footprint, budget / GIB, least=False))
            assert plans[-1].peak(footprint) <= budget

    parked = 6 * (device.type == "cuda")
    assert [plan.kept for plan in plans[:6]] == [6, 5, 4, 3, 2, 1]
    assert (plans[-1].parked, plans[-1].kept) == (parked, 0)
    assert choose_plan(base, footprint, None, least=True) == MemoryPlan(parked, 6 - parked, 0)
    with pytest.raises(QtrainError, match="the model and its adapters need"):
        choose_plan(base, footprint, 1e-6, least=False)
