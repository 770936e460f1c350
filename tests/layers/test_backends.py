"""One layer on each back end, at the shapes that break kernels."""

import pytest
import torch
import torch.nn.functional as F

import qtrain
from qtrain.formats.block_fp8 import block_fp8_weight, round_to_fp8
from qtrain.formats.gptq import read_gptq
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.formats.nf4 import round_to_nf4
from qtrain.layers import backends
from qtrain_kernels import runtime
from support.cases import SLOW_TO_INTERPRET, only
from support.compare import FLOATS, relative_error, strided
from support.eight_bit import FP8, skip_unless_it_runs
from support.gptq import Gptq

INPUTS, OUTPUTS = 100, 65
ROUNDINGS = {"int3": lambda dense: round_to_nearest(dense, 3, 32), "nf4": round_to_nf4, "fp8": round_to_fp8}
ROUNDINGS["act-order"] = lambda dense: read_gptq(
    **Gptq.random(*dense.shape, act_order=True).tensors(), bits=4, checkpoint_format="gptq"
)


def layer_of(weight, backend, device, bias=None):
    if backend == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    return qtrain.set_phase(qtrain.QuantLinear(weight, bias, torch.float32).to(device), "train", backend=backend)


@pytest.fixture
def dirty_memory(monkeypatch):
    """Whatever is not written holds NaN."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:Deterministic behavior")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *(("int3", name) for name in ("decode", "fused", "stream", "cpu", "torch")),
        *[("act-order", "auto"), ("nf4", "auto"), ("fp8", "fp8")],
    ],
)
def test_ragged_strided_inputs_of_three_axes(kind, backend, dtype, device, dirty_memory):
    layer = layer_of(ROUNDINGS[kind](torch.randn(OUTPUTS, INPUTS)), backend, device, bias := torch.randn(OUTPUTS))
    dense, tolerance = layer.dequantize().double().cpu(), 0.04 if backend == "fp8" else 2 * torch.finfo(dtype).eps
    given, grad = torch.randn(2, 3, INPUTS).to(dtype), torch.randn(2, 3, OUTPUTS).to(dtype)

    x, passed = strided(given.to(device)).requires_grad_(), strided(grad.to(device))
    out = layer(x)
    layer(torch.zeros_like(x))  # a second call leaves the first result alone
    out.backward(passed)
    assert (out.shape, out.dtype, out.device) == ((2, 3, OUTPUTS), dtype, x.device)
    assert relative_error(out.detach(), F.linear(given.double(), dense, bias.double())) < tolerance
    assert relative_error(x.grad, grad.double() @ dense) < tolerance
    assert torch.equal(x.cpu(), given) and torch.equal(passed.cpu(), grad)
    assert layer(x[:0]).shape == (0, 3, OUTPUTS)


@pytest.mark.parametrize("backend", backends.BACKENDS)
def test_the_scale_multiplies_and_the_bias_adds(backend, device):
    weight, x = block_fp8_weight(torch.ones(2, 2).to(FP8), torch.tensor([[0.5]]), (128, 128)), torch.ones(1, 2)
    for bias, expected in [(None, [1.0, 1.0]), (torch.tensor([2.0, 3.0]), [3.0, 4.0])]:
        assert layer_of(weight, backend, device, bias)(x.to(device))[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", only([torch.float16], FLOATS, SLOW_TO_INTERPRET), ids=str)
@pytest.mark.parametrize(("kind", "rows"), [("int3", 1), ("act-order", 3), ("nf4", 17), ("fp8", 40)])
def test_the_fused_matmul(kind, rows, dtype, triton_device):
    skip_unless_it_runs(triton_device, dtype, None)
    layer = layer_of(ROUNDINGS[kind](torch.randn(OUTPUTS, 300)), "fused", triton_device, torch.randn(OUTPUTS)).to(dtype)
    x = torch.randn(rows, 300, dtype=dtype, device=triton_device)
    exact = F.linear(x.double(), layer.dequantize().double(), layer.bias.double())
    assert relative_error(layer(strided(x)), exact) < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize(
    ("backend", "rows", "kernel"),
    [("auto", 31, "few"), ("auto", 32, "decode"), ("decode", 1, "decode"), ("fused", 32, "few"), ("torch", 1, None)],
)
def test_which_kernel_runs(backend, rows, kernel, triton_device, monkeypatch):
    layer, launched = layer_of(round_to_nearest(torch.randn(8, 32), 4, 32), backend, triton_device), []
    monkeypatch.setattr(type(runtime.jit(layer_of)), "__getitem__", lambda self, _: launched.append(self) or _nothing)
    layer(torch.zeros(rows, 32, device=triton_device))
    assert (launched[0].fn.__name__.split("_")[1] if launched else None) == kernel


def _nothing(*_, **__):
    pass
