import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qtrain
from qtrain.engine import warmup
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from support.models import assert_same_gradients, loss_and_gradients, random_ids, twins, with_adapters


class Garbage(TorchDispatchMode):
    """For a CPU, which has no kernels to leave unrun: every matmul gives noise."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.normal_(generator=torch.Generator()) if "mm" in function.name() else result


@pytest.mark.parametrize("compute", ["exact", "int8"])
@pytest.mark.parametrize("plan", [MemoryPlan(0, 0, 2), MemoryPlan(1, 1, 0)], ids=str)
def test_a_warm_up_leaves_no_trace(compute, plan, device, tmp_path, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(warmup, "compiling_only", Garbage)
        plan = MemoryPlan(0, 2 - plan.kept, plan.kept)
    ids, results = random_ids(2, 16), []
    for warms_up in (True, False):
        torch.manual_seed(0)
        model = qtrain.optimize(with_adapters(*twins(tmp_path / str(warms_up), device=device))[0], compute)
        plan.apply(engine_of(model))
        if warms_up:
            warmup.warm_up(engine_of(model), 2, 16)
        results.append(loss_and_gradients(model, input_ids=ids))
    assert_same_gradients(*results)


@pytest.mark.gpu
def test_after_a_warm_up_only_the_head_has_kernels_to_compile(tmp_path, monkeypatch):
    from triton import knobs

    pair = twins(tmp_path, device="cuda", dtype=torch.bfloat16, hidden_size=192, intermediate_size=320)
    model, compiled = qtrain.optimize(with_adapters(*pair)[0], "auto"), set()
    warmup.warm_up(engine_of(model), 2, 48)
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.add(fn.name.split(".")[-1]))
    for compute in ("exact", "int8", "int8"):
        loss_and_gradients(qtrain.optimize(model, compute), input_ids=random_ids(2, 48))
    assert compiled <= {"_cross_entropy_kernel", "_rms_norm_backward_kernel"}


@pytest.mark.gpu
def test_a_warm_up_binds_no_launcher_on_another_thread(tmp_path, monkeypatch):
    """Two threads that loaded Triton 3.6's launchers at once could each get the other's."""
    from triton import knobs

    pair = twins(tmp_path, device="cuda", dtype=torch.float16, hidden_size=320, intermediate_size=448)
    model, threads = qtrain.optimize(with_adapters(*pair)[0], "int8"), []
    monkeypatch.setattr(knobs.runtime, "kernel_load_start_hook", lambda *_: threads.append(threading.current_thread()))
    warmup.warm_up(engine_of(model), 2, 48)
    assert set(threads) <= {threading.current_thread()}
    loss_and_gradients(model, input_ids=random_ids(2, 48))
    assert threads
