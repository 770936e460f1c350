"""Where there is no GPU, a stand-in replays."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import qtrain
from qtrain.engine.graphs.pools import Pools
from qtrain.engine.graphs.recording import Recording
from support.graphs import graphs_on_the_cpu
from support.models import (
    twins,
    with_adapters,
)
from support.replays import DEVICE


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)


@pytest.fixture
def replayed(monkeypatch):
    """Counts the passes that were, and in `launched` those too that were thrown away."""
    counter, call = mock.Mock(), Recording.__call__
    monkeypatch.setattr(Recording, "__call__", lambda *args: (counter.launched(), call(*args), counter())[1])
    return counter


@pytest.fixture
def pools_taken(monkeypatch):
    """Weak references to them. Nothing is collected meanwhile, so one that a cycle holds stays."""

    def take(*args, stock=Pools.take):
        taken.append(weakref.ref(pool := stock(*args)))
        return pool

    taken = []
    monkeypatch.setattr(Pools, "take", take)
    gc.disable()
    yield taken
    gc.enable()


@pytest.fixture
def build(tmp_path):
    def build(family="llama", compute="exact", dtype=torch.float32, sizes=None, **adapters):
        model, dense = with_adapters(*twins(tmp_path, family, None, DEVICE, dtype, **sizes or {}), **adapters)
        return qtrain.optimize(model, compute), dense

    return build
