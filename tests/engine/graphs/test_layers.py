"""A sharded model replays a layer at a time, and learns what a whole one does without graphs."""

import copy
import logging
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import qtrain
from qtrain.distributed.flat import flattened_layers
from qtrain.engine.engine import engine_of
from qtrain.engine.graphs.pools import Pools
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.training.strategies.fsdp import _IntegersStayFrozen
from support.compare import relative_error
from support.models import trained
from support.replays import DEVICE, LOOPS, batch, graphs_of, in_autocast, learned, plain, two_forwards, unreplayed
from support.wrappers import tiny_family

LAYERS = 3
pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")


@pytest.fixture(autouse=True)
def one_rank(tmp_path):
    dist.init_process_group(
        "nccl" if DEVICE.type == "cuda" else "gloo", f"file://{tmp_path}/group", rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


@pytest.fixture
def model(build):
    return build(sizes={"num_hidden_layers": LAYERS})[0]


def layers_of(model):
    return engine_of(model).parts.layers


def sharded(model, as_the_trainer=True, reshards=True):
    """Or else as Accelerate does: tensor by tensor, and the adapters too."""
    adapters = {weight for name, weight in model.named_parameters() if "lora" in name and as_the_trainer}
    options = {"mesh": init_device_mesh(DEVICE.type, (1,)), "reshard_after_forward": reshards}
    with _IntegersStayFrozen():
        for layer in flattened_layers(model, DEVICE) if as_the_trainer else layers_of(model):
            fully_shard(layer, ignored_params=adapters, **options)
        return fully_shard(model, ignored_params=adapters, **options)


def without_graphs(model):
    return qtrain.optimize(copy.deepcopy(model), cuda_graphs=False)


def assert_learns_alike(model, twin, loop=plain, tolerance=1e-4):
    expected = learned(twin, loop)
    assert expected.norm() > 0 and relative_error(learned(model, loop), expected) < tolerance


@pytest.mark.sampled
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_learns_what_it_would_whole(loop, model, replayed):
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False))
    twin = without_graphs(model)
    assert_learns_alike(sharded(model), twin, loop, 0.03 if loop is in_autocast else 1e-4)
    assert replayed.call_count >= 3 * LAYERS


@pytest.mark.sampled
@pytest.mark.parametrize("reshards", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_sharded_adapters_get_the_dense_models_gradients(family, reshards, build, replayed):
    model, dense = build(family)
    sharded(model, as_the_trainer=False, reshards=reshards)
    for lengths in [(20, 9), (70, 3), (90, 80), (5,), (100, 70)]:
        inputs = batch(*lengths)
        plain(model, inputs)
        plain(dense, {name: x.cpu() for name, x in inputs.items()})
    for own, expected in zip(trained(model).values(), trained(dense).values(), strict=True):
        assert isinstance(own, DTensor) and relative_error(own.grad.to_local().cpu(), expected.grad) < 1e-4
    assert replayed.call_count == 4 * len(layers_of(model))


@pytest.mark.sampled
@pytest.mark.parametrize("loop", [plain, two_forwards])
@pytest.mark.parametrize(
    ("compute", "dtype", "plan"),
    [
        ("exact", torch.float32, MemoryPlan(0, 2, 1, tile=50)),
        ("int8", torch.float32, MemoryPlan(0, 1, 2)),
        pytest.param("exact", torch.float32, MemoryPlan(3, 0, 0), marks=pytest.mark.gpu),
        pytest.param("exact", torch.bfloat16, MemoryPlan(1, 1, 1), marks=pytest.mark.gpu),
        pytest.param("int8", torch.bfloat16, MemoryPlan(1, 1, 1), marks=pytest.mark.gpu),
    ],
)
def test_dropout_recomputation_and_offloading(loop, compute, dtype, plan, build, replayed):
    model, _ = build(compute=compute, dtype=dtype, sizes={"num_hidden_layers": LAYERS}, lora_dropout=0.3)
    plan.apply(engine_of(model))
    twin = unreplayed(model)
    assert_learns_alike(sharded(model), twin, loop, 1e-5 if dtype == torch.float32 else 0.02)
    assert replayed.call_count >= 3 * LAYERS


def test_a_partial_backward_pass_overwrites_other_sizes(model):
    def loop(model, inputs):
        first, second = model(**inputs).loss, model(**batch(90, 70)).loss
        first.backward(inputs=list(trained(layers_of(model)[-1]).values()))
        second.backward()

    twin = without_graphs(model)
    assert_learns_alike(sharded(model, reshards=False), twin, loop)


def test_one_backward_pass_repeats_no_forward_replay(model, replayed):
    learned(sharded(model), plain, steps=2)
    (series,) = graphs_of(model)._setups[0].recordings.values()
    for recording in series._recordings:
        recording._forward = mock.Mock(side_effect=recording._forward)
    plain(model, batch(20, 9))
    assert [recording._forward.call_count for recording in series._recordings] == [1] * LAYERS


CHANGES = {
    "a hook": lambda layer: layer.mlp.register_forward_hook(lambda _, __, out: 2 * out),
    "a hook on the layer": lambda layer: layer.register_forward_hook(lambda _, __, out: out + out.shape[0]),
    "a scale": lambda layer: layer.mlp.up_proj.scaling.update(default=5.0),
    "a frozen adapter": lambda layer: layer.mlp.up_proj.lora_A.requires_grad_(False),
}


@pytest.mark.sampled
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("steps", [1, 2], ids=["before recording", "after"])
def test_a_change_to_one_layer_is_followed(change, steps, model):
    twin = without_graphs(model)
    for each in (sharded(model), twin):
        learned(each, plain, steps)
        CHANGES[change](layers_of(each)[1])
    assert_learns_alike(model, twin)


@pytest.mark.sampled
@pytest.mark.parametrize("fitting", range(LAYERS))
def test_the_layers_that_do_not_fit_run_as_python(fitting, model, replayed, pools_taken, monkeypatch):
    monkeypatch.setattr(Pools, "room", lambda *_: 2**36 if replayed.call_count < fitting else -(2**36))
    twin = without_graphs(model)
    assert_learns_alike(sharded(model), twin)
    assert replayed.call_count == fitting and not any(pool() for pool in pools_taken)


def test_layers_that_share_keys_run_as_python(replayed, caplog):
    base = tiny_family("gemma4_text").to(DEVICE)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    twin = without_graphs(qtrain.optimize(model).train())
    with caplog.at_level(logging.INFO, "qtrain"):
        assert_learns_alike(sharded(model), twin)
    assert not replayed.called and "more than tensors" in caplog.text


def test_a_unit_inside_a_layer_is_named(model):
    with _IntegersStayFrozen():
        fully_shard(layers_of(model)[1].mlp, mesh=init_device_mesh(DEVICE.type, (1,)))
    assert "LlamaMLP with hooks" in graphs_of(model).why_not(engine_of(model))
