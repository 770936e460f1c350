import gc
import logging
import os
import threading
from collections import Counter
from unittest import mock

import pytest
import torch

# Triton reads this when a kernel is defined, so a process either interprets every kernel or compiles every one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"  # references must be transformers' own code
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports every trainer that it builds
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if item.get_closest_marker("slow_to_interpret") and "interpreter" in item.callspec.params.values():
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("sampled") and not any(map(item.get_closest_marker, ("slow", "gpu"))):
            if cases[item.function] % 3:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        is_asked_for = "slow" in item.config.option.markexpr or torch.cuda.is_available()
        if item.get_closest_marker("slow") and not is_asked_for:
            item.add_marker(pytest.mark.skip(reason="slow without a GPU; pytest -m slow runs it"))


@pytest.fixture(autouse=True)
def small_heap():
    """Every training run ends with a collection, which would otherwise walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def default_log_level():
    """A command that ran in this process has set its own."""
    logging.getLogger("qtrain").setLevel(logging.NOTSET)


@pytest.fixture
def stock_qwen3_5_on_the_cpu():
    from transformers.models.qwen3_5 import modeling_qwen3_5

    from qtrain.engine.proof import without_kernel_packages

    with without_kernel_packages([modeling_qwen3_5.__name__]):
        yield


@pytest.fixture
def stock_qwen3_5_moe_on_the_cpu():
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

    from qtrain.engine.proof import without_kernel_packages

    with without_kernel_packages([modeling_qwen3_5_moe.__name__]):
        yield


@pytest.fixture
def own_accelerate_state():
    """A Trainer leaves its device and precision in Accelerate's globals and the environment."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty Hub on loopback in place of the real one, and an empty cache."""
    from support.hub import serving

    with serving(tmp_path_factory.mktemp("hf_home"), monkeypatch) as hub:
        yield hub


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Where users run: the references on a CPU, the kernels on a GPU."""
    return torch.device(request.param)


@pytest.fixture(params=["interpreter", CUDA])
def triton_device(request, monkeypatch):
    """Where the kernels run: in Triton's interpreter, with every address checked, or on a GPU."""
    return _device(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "interpreter", CUDA])
def any_device(request, monkeypatch):
    return _device(request.param, monkeypatch)


def _device(name, monkeypatch):
    if name != "interpreter":
        return torch.device(name)
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the interpreter is off where there is a GPU")
    from qtrain_kernels import runtime
    from support import interpreter

    monkeypatch.setattr(runtime, "TRITON_DEVICES", ("cpu",))
    interpreter.check_addresses(monkeypatch)
    interpreter.allow_loops_over_arguments(monkeypatch)
    interpreter.round_fma_once(monkeypatch)
    interpreter.patch_once_a_launch(monkeypatch)
    interpreter.skip_unread_overflow_checks(monkeypatch)
    interpreter.look_up_dtypes_once(monkeypatch)
    interpreter.pretend_gpu(monkeypatch, major=9)
    return torch.device("cpu")


@pytest.fixture
def shapes(monkeypatch):
    """Of the layers' inputs, but for the proof's. A hook could not tell them, since it keeps the padding."""
    from qtrain.fused import layer

    seen, run_layer = set(), layer._run_layer

    def watched(run, module, forward, args, kwargs, hidden, *more, **options):
        if threading.current_thread() is threading.main_thread():
            seen.add(tuple(hidden.shape[:2]))
        return run_layer(run, module, forward, args, kwargs, hidden, *more, **options)

    monkeypatch.setattr(layer, "_run_layer", watched)
    return seen
