"""The graphs' memory: what shares it, and when it is given back."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch

import qtrain
from qtrain.engine.engine import engine_of
from qtrain.engine.graphs import replays
from qtrain.engine.graphs.capture import NotReplayable
from qtrain.engine.graphs.pools import Pools
from qtrain.engine.memory_plan import MemoryPlan
from support.compare import relative_error
from support.models import (
    assert_same_gradients,
    loss_and_gradients,
)
from support.replays import batch, graphs_of, learned, plain, unreplayed, warm


def test_inference_mode_and_no_grad_share_a_pool(build, replayed):
    model, inputs, losses = build()[0], batch(20, 9), []
    for mode in [torch.inference_mode] * 3 + [torch.no_grad] * 3:
        with mode():
            losses.append(model(**inputs).loss.item())
    assert replayed.call_count == 4 and losses == pytest.approx(losses[:1] * 6)


def beside_a_python_pass(model, inputs):
    for loss in (model(**batch(100, 100), output_hidden_states=True).loss, model(**inputs).loss):
        loss.backward()


def growing(model, inputs):
    plain(model, batch(*[inputs["input_ids"].shape[1] * 4] * (inputs["input_ids"].shape[1] - 18)))


def across_two_pools(model, inputs):
    first = model(**inputs).loss
    graphs_of(model).release()
    (first + model(**batch(40, 9)).loss).backward()


@pytest.mark.gpu
@pytest.mark.parametrize("loop", [beside_a_python_pass, across_two_pools, growing])
def test_passes_keep_their_offloaded_activations_apart(loop, build, replayed):
    model, _ = build()
    MemoryPlan(2, 0, 0).apply(engine_of(model))
    twin = unreplayed(model)
    for each in (model, twin):
        plain(each, batch(20, 9))
    assert relative_error(learned(model, loop), learned(twin, loop)) < 1e-4 and replayed.called


@contextlib.contextmanager
def room_for(model, pools):
    """That many times the pools' size, besides the pools."""
    room = pools * graphs_of(model).pools.bytes
    with mock.patch.object(Pools, "room", lambda *_: room):
        yield


@pytest.mark.parametrize(
    ("pools", "length", "is_kept"), [(1, 20, True), (1, 120, False), (2, 120, True), (2, 300, False)]
)
def test_an_evaluation_gets_the_pool_if_it_may_need_it(pools, length, is_kept, build, replayed):
    model = warm(build()[0])
    with room_for(model, pools), torch.no_grad():
        model.eval()(**batch(length))
    assert bool(graphs_of(model).pools.bytes) == is_kept
    plain(model.train(), batch(20, 9))
    assert replayed.call_count == 2


@pytest.mark.parametrize("failure", ["no room", "out of memory"])
def test_a_size_that_does_not_fit_runs_as_python(failure, build, replayed, monkeypatch):
    model, dense = build()
    with monkeypatch.context() as patch:
        if failure == "no room":
            patch.setattr(Pools, "room", lambda *_: -1)
        else:
            patch.setattr(torch.autograd, "grad", mock.Mock(side_effect=torch.OutOfMemoryError))
        for _ in range(3):
            inputs = batch(90, 70)
            assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), 1e-4)
    plain(model, batch(90, 70))
    assert not replayed.called and not graphs_of(model).pools.bytes
    warm(model)


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, RuntimeError, NotReplayable])
def test_a_failed_recording_is_freed_at_once(failure, build, pools_taken, monkeypatch):
    def fail(*_, **__):
        raise failure("in the backward pass")

    plain(model := build()[0], batch(20, 9))
    monkeypatch.setattr(torch.autograd, "grad", fail)
    plain(model, batch(20, 9))
    assert [pool() for pool in pools_taken] == [None]


def test_recordings_that_are_lost_again_and_again_become_rare(build, monkeypatch):
    monkeypatch.setattr(replays, "_MOST_CREDIT", 2 * replays._PRICE)
    model, recorded = build()[0], 0
    for _ in range(8):
        plain(model, batch(5))
        recorded += graphs_of(model).recordings
        graphs_of(model).release()
    assert recorded == 2


@pytest.mark.parametrize(
    "finish", [lambda model: qtrain.set_phase(model, "generate"), lambda model: model.cpu(), qtrain.merge]
)
def test_the_pool_is_freed_though_losses_are_kept(finish, build):
    model = warm(build()[0])
    (loss := model(**batch(20, 9)).loss).backward()
    pool = weakref.ref(graphs_of(model).pools._pools[True])
    finish(model)
    assert pool() is None and loss.grad_fn


@pytest.mark.gpu
def test_released_pools_leave_the_gpu(build):
    model, held = build(dtype=torch.bfloat16)[0], []
    for _ in range(4):
        graphs_of(warm(model)).forget()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[0]


@pytest.mark.gpu
@pytest.mark.parametrize("own", ["", "garbage_collection_threshold:0.9", "expandable_segments:False"])
def test_only_the_pool_is_expandable_and_the_users_settings_stay(own, build, request):
    def settings():
        return torch.cuda.memory._snapshot()["allocator_settings"]

    change, original = torch._C._accelerator_setAllocatorSettings, settings()["PYTORCH_CUDA_ALLOC_CONF"]
    request.addfinalizer(lambda: change(original))
    change(own)
    before, pool = settings(), graphs_of(warm(build()[0])).pools._pools[True]
    segments = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == pool.capturer._handle]
    assert {each["is_expandable"] for each in segments} == {"expandable" not in own}
    assert settings() == before
