"""The memory plan under cgroups' limits and on a GPU that shares the host's memory, both pretended."""

from types import SimpleNamespace

import psutil
import pytest
import torch

import qtrain
from qtrain import QtrainError
from qtrain.engine import free_memory
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import GIB, choose_plan
from support.models import tiny_model

NO_LIMIT_V1 = 2**63 - 4096


def v1(limit, used, cache=0):
    stat = f"active_file 0\ntotal_shmem {GIB}\ntotal_active_file {cache // 4}\ntotal_inactive_file {cache * 3 // 4}"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def v2(limit, used, cache=0, high="max"):
    stat = f"file {cache + GIB}\nshmem {GIB}\nactive_file {cache // 4}\ninactive_file {cache * 3 // 4}"
    return {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Has 100 GiB available. Call it to put this process in cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(free_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(free_memory, "_CGROUP_ROOT", tmp_path / "root")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)

    def join(own, groups):
        (tmp_path / "own").write_text(f"{own}\n")
        for group, files in groups.items():
            (folder := tmp_path / "root" / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / name).write_text(f"{content}\n")

    return join


def on_a_gpu(monkeypatch, is_integrated, unused_gib):
    model = qtrain.optimize(tiny_model().requires_grad_(False))
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=is_integrated))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(unused_gib * GIB), 120 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    return model


CGROUPS = {
    "v2, no limit": ("0::/user/7", {"user/7": v2("max", 9 * GIB)}, 100),
    "v2, a limit above what is free": ("0::/", {"": v2(500 * GIB, GIB)}, 100),
    "v2, a container": ("0::/", {"": v2(16 * GIB, 14 * GIB, cache=8 * GIB)}, 10),
    "v2, a job's step": ("0::/job/step", {"job": v2(32 * GIB, 20 * GIB), "job/step": v2("max", GIB)}, 12),
    "v2, throttled": ("0::/a:b", {"a:b": v2(32 * GIB, GIB, high=8 * GIB)}, 7),
    "v2, over its limit": ("0::/", {"": v2("max", 9 * GIB, high=8 * GIB)}, 0),
    "v1, no limit": ("4:memory:/", {"memory": v1(NO_LIMIT_V1, GIB)}, 100),
    "v1, a container": ("5:cpu:/x\n4:memory:/docker/1f", {"memory": v1(8 * GIB, 7 * GIB, cache=4 * GIB)}, 5),
    "v1 beside v2, a job's step": (
        "4:hugetlb,memory:/job/step\n0::/",
        {"memory/job": v1(6 * GIB, 2 * GIB), "memory/job/step": v1(NO_LIMIT_V1, GIB)},
        4,
    ),
    "not mounted": ("0::/job", {}, 100),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_the_tightest_limit_holds(case, host):
    own, groups, gib = CGROUPS[case]
    host(own, groups)
    assert free_memory.room_on_host() == gib * GIB


def test_the_ranks_of_a_host_share_it(host, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert free_memory.room_on_host() == 25 * GIB


def test_a_plan_for_the_cpu_stops_at_the_limit(host):
    model = qtrain.optimize(tiny_model())
    estimate = engine_of(model).estimate_memory(2**20)
    assert choose_plan(model, estimate, None, least=False).kept == 2
    host("0::/", {"": v2(2 * GIB, GIB)})
    with pytest.raises(QtrainError, match=r"only 0\.90 GiB is free"):
        choose_plan(model, estimate, None, least=False)


def test_offload_stops_at_the_limit(host, monkeypatch):
    model = on_a_gpu(monkeypatch, is_integrated=0, unused_gib=60)
    estimate = engine_of(model).estimate_memory(2**20)  # a layer offloads a quarter of a GiB
    assert choose_plan(model, estimate, None, least=True).offloaded == 2
    host("0::/", {"": v2(GIB, GIB // 2)})
    assert choose_plan(model, estimate, None, least=True).offloaded == 1


def test_in_one_pool_the_page_cache_is_free_and_the_host_is_no_refuge(host, monkeypatch):
    model = on_a_gpu(monkeypatch, is_integrated=1, unused_gib=0.5)
    estimate = engine_of(model).estimate_memory(2**20)
    assert choose_plan(model, estimate, None, least=False).kept == 2
    assert choose_plan(model, estimate, None, least=True).offloaded == 0
    assert estimate.spare == 0  # the embedding stays
