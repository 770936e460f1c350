from pathlib import Path

import pytest
import torch

from qtrain_kernels import runtime, swiglu
from support.processes import run_python


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_kernel_compiles(capability, tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_all.py")  # about a hundred compilations, for minutes
    environment = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_DEFAULT_FP_FUSION": "0"}  # Triton 3.10's default
    result = run_python(script, capability, timeout=600, **environment)
    assert "_decode_kernel" in result


def test_the_address_check_catches_a_read_past_the_end(triton_device):
    if triton_device.type == "cuda":
        pytest.skip("a real fault would end the process")
    gate_up, out = torch.zeros(64)[:15], torch.zeros(8)
    with pytest.raises(Exception, match="outside every argument"):
        runtime.launch(swiglu._swiglu_kernel, (1,), gate_up, out, 8, BLOCK_K=8)


def test_a_kernel_is_launched_on_its_tensors_gpu(monkeypatch):
    class OnSecondGpu:
        is_cuda, device = True, torch.device("cuda", 1)

    events = []

    class Selected:
        def __init__(self, device):
            self.device = device

        def __enter__(self):
            events.append(self.device)

        def __exit__(self, *_):
            events.append("restored")

    monkeypatch.setattr(torch.cuda, "device", Selected)
    runtime.launch({(1,): lambda tensor, **_: events.append("launched")}, (1,), OnSecondGpu())
    assert events == [torch.device("cuda", 1), "launched", "restored"]


def test_everything_runs_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, qtrain
from qtrain_kernels import cross_entropy
from qtrain_kernels.lora import dropout as lora_dropout
from qtrain_kernels import rms_norm
from qtrain_kernels import rope
from qtrain_kernels import swiglu
from support.gptq import Gptq
weight = Gptq.random(8, 32)
assert torch.equal(qtrain.QuantLinear.from_gptq(**weight.tensors(), bits=4).dequantize(torch.float32), weight.dense())
print(sorted(name for name in ("transformers", "peft") if name in sys.modules))
"""
    assert run_python("-c", program).strip() == "[]"
