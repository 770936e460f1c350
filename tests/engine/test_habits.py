"""What people do around a model in their own loops, judged by stock PEFT over a dense twin."""

import math

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import qtrain
from qtrain import QtrainError
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.engine.speedup import int8_speedup
from support.compare import relative_error
from support.experts import adapted_twins
from support.graphs import graphs_on_the_cpu
from support.models import joined, random_ids, trained, twins, with_adapters
from support.replays import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:This training call")


@pytest.fixture
def pair(tmp_path, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    return with_adapters(*twins(tmp_path, device=DEVICE))


def loss_of(model, ids):
    return model(input_ids=ids.to(model.device), labels=ids.to(model.device)).loss


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}], ids=["SWA", "EMA"])
def test_an_average_of_the_weights_leaves_the_base_alone(options, pair):
    ids, logits = random_ids(), []
    for model in (qtrain.optimize(pair[0]), pair[1]):
        average = AveragedModel(model, **options)
        for _ in range(3):
            for weight in trained(model).values():
                weight.data *= 1.5
            average.update_parameters(model)
        logits.append(average(ids.to(model.device)).logits.detach().cpu())
    assert relative_error(*logits) < 1e-4


@pytest.mark.parametrize("is_optimized", [False, True])
def test_a_second_derivative_is_refused_and_never_dropped(is_optimized, pair):
    model, ids = qtrain.optimize(pair[0]) if is_optimized else pair[0], random_ids()
    for _ in range(2):  # the second is a replay
        loss_of(model, ids).backward()
        with pytest.raises(QtrainError, match="no second derivatives"):
            torch.autograd.grad(loss_of(model, ids), list(trained(model).values()), create_graph=True)


def computed_weight(layer):
    source = (B := layer.lora_B["default"]).weight.detach().clone().requires_grad_()
    del B.weight
    B.weight = 2 * source
    return source


def learnt_scale(layer):
    layer.scaling["default"] = torch.tensor(1.5, device=layer.lora_A["default"].weight.device, requires_grad=True)
    return layer.scaling["default"]


@pytest.mark.parametrize(
    ("change", "path"), [(computed_weight, "up_proj"), (computed_weight, "experts"), (learnt_scale, "up_proj")]
)
@pytest.mark.parametrize("plan", [MemoryPlan(0, 0, 2), MemoryPlan(0, 2, 0, tile=16)], ids=["kept", "in tiles"])
def test_a_tensor_that_is_no_parameter_gets_its_gradient(change, path, plan, pair):
    (model, dense), ids, grads = adapted_twins(device=DEVICE) if path == "experts" else pair, random_ids(), []
    plan.apply(engine_of(qtrain.optimize(model)))
    for each in (model, dense):
        source = change(each.get_submodule(f"base_model.model.model.layers.0.mlp.{path}"))
        for _ in range(3):
            loss_of(each, ids).backward(retain_graph=True)
        grads.append(source.grad.cpu())
    assert relative_error(*grads) < 1e-3


def test_a_learnt_scale_on_experts_is_refused_as_in_peft():
    model = qtrain.optimize(adapted_twins(device=DEVICE)[0])
    learnt_scale(model.get_submodule("base_model.model.model.layers.0.mlp.experts"))
    with pytest.raises(QtrainError, match="must be a number"):
        loss_of(model, random_ids())


@pytest.fixture
def every_trial(monkeypatch):
    """Whatever its timing gives, `auto` goes on to try each mix, and ends exact."""
    monkeypatch.setattr(autotune, "int8_speedup", lambda *args: 2 + int8_speedup(*args))
    monkeypatch.setattr(autotune, "LEAST_COSINE", 1)


@pytest.mark.usefixtures("every_trial")
def test_a_hook_that_the_model_needs_runs_in_every_pass(pair):
    ids, grads = random_ids(), []
    for model in (qtrain.optimize(pair[0], "auto", math.inf), pair[1]):
        B = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj.lora_B.default")
        B.half_weight = torch.nn.Parameter(B.weight.detach())
        del B.weight
        B.register_forward_pre_hook(lambda module, _: setattr(module, "weight", 2 * module.half_weight))
        loss_of(model, ids).backward()
        grads.append(B.half_weight.grad.cpu())
    assert relative_error(*grads) < 1e-4


@pytest.mark.usefixtures("every_trial")
@pytest.mark.parametrize("path", ["", ".mlp", ".self_attn.q_proj.lora_A.default"])
def test_hooks_see_no_pass_but_the_callers(path, pair):
    def gradient(model):
        outputs, grads = [], []
        module = model.get_submodule(f"base_model.model.model.layers.0{path}")
        module.register_forward_hook(lambda _, __, output: outputs.append(output))
        next(iter(trained(model).values())).register_hook(grads.append)
        (loss_of(model, ids) + sum(output.square().mean() for output in outputs)).backward()
        assert len(outputs) == len(grads) == 1
        return joined({name: weight.grad.cpu() for name, weight in trained(model).items()})

    ids = random_ids()
    assert relative_error(gradient(qtrain.optimize(pair[0], "auto", math.inf)), gradient(pair[1])) < 1e-4
