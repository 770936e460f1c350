import itertools
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from qtrain_kernels import glu, runtime
from support.cases import slow
from support.processes import run_python


@pytest.mark.parametrize("arguments", ["90 --quick", *map(slow, ["75", "80", "86", "89", "90", "100", "120"])])
def test_every_kernel_compiles(arguments, tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_all.py")
    environment = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_DEFAULT_FP_FUSION": "0"}  # Triton 3.10's default
    result = run_python(script, *arguments.split(), timeout=600, **environment)
    assert "_decode_kernel" in result


def test_the_address_check_catches_a_read_past_the_end(triton_device):
    if triton_device.type == "cuda":
        pytest.skip("a real fault would end the process")
    gate_up, out = torch.zeros(64)[:15], torch.zeros(8)
    with pytest.raises(Exception, match="outside every argument"):
        runtime.launch(glu._glu_kernel, (1,), gate_up, out, 8, "silu", BLOCK_K=8)


def test_the_address_check_catches_a_misaligned_read(triton_device):
    if triton_device.type == "cuda":
        pytest.skip("a real fault would end the process")
    gate_up = torch.frombuffer(bytearray(65), dtype=torch.float32, offset=1)
    with pytest.raises(Exception, match="misaligned"):
        runtime.launch(glu._glu_kernel, (1,), gate_up, torch.zeros(8), 8, "silu", BLOCK_K=8)


def test_a_kernel_is_launched_on_its_tensors_gpu(monkeypatch):
    """On two pretended cards, of which the first is the current one."""
    gpus, launched_on = SimpleNamespace(current=torch.device("cuda", 0)), []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *_, **__: launched_on.append(gpus.current.index)

    monkeypatch.setattr(torch.cuda, "device", lambda device: mock.patch.object(gpus, "current", device))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(gpus, "current", device))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpus.current.index)
    monkeypatch.setattr(torch.version, "cuda", None)
    for index in (1, 0):
        runtime.launch(Kernel(), (1,), SimpleNamespace(is_cuda=True, device=torch.device("cuda", index)))
        assert gpus.current.index == 0
    assert launched_on == [1, 0]


@pytest.mark.gpu
def test_a_repeated_launch_never_takes_a_binary_that_was_specialized_for_another():
    values = torch.randn(4 * 64 + 1, device="cuda")
    for _ in range(2):
        for dtype, first, width, activation in itertools.product(
            (torch.float32, torch.bfloat16), (0, 1), (2, 34, 64), ("silu", "gelu")
        ):
            gate_up = values.to(dtype)[first : first + 4 * width].view(4, width)
            torch.testing.assert_close(glu.glu(gate_up, activation), glu.glu_reference(gate_up, activation))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_kernel_runs_on_a_gpu_that_is_not_the_current_one():
    gate_up = torch.randn(4, 16, device="cuda:1")
    torch.testing.assert_close(glu.glu(gate_up, "silu"), glu.glu_reference(gate_up, "silu"))
    assert torch.cuda.current_device() == 0


def test_everything_runs_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, qtrain
from qtrain_kernels import cross_entropy
from qtrain_kernels.lora import dropout as lora_dropout
from qtrain_kernels import rms_norm
from qtrain_kernels import rope
from qtrain_kernels import glu
from support.gptq import Gptq
weight = Gptq.random(8, 32)
assert torch.equal(qtrain.QuantLinear.from_gptq(**weight.tensors(), bits=4).dequantize(torch.float32), weight.dense())
print(sorted(name for name in ("transformers", "peft") if name in sys.modules))
"""
    assert run_python("-c", program).strip() == "[]"
