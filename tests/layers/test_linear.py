import copy
import io

import pytest
import torch
import torch.nn.functional as F

from qtrain import QtrainError, QuantLinear, set_phase
from support.cases import slow
from support.compare import FLOATS, relative_error, strided
from support.gptq import Gptq

INPUTS, OUTPUTS = 64, 24


@pytest.fixture
def weight():
    return Gptq.random(OUTPUTS, INPUTS, act_order=True)


def layer_of(weight, device="cpu", **options):
    return QuantLinear.from_gptq(**weight.tensors(), bits=weight.bits, **options).to(device)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 1, 3)])
def test_output_and_gradients_match_a_dense_layer(weight, dtype, leading, any_device):
    bias = torch.randn(OUTPUTS)
    layer = layer_of(weight, any_device, bias=bias.clone())
    if any_device.type == "cpu" and dtype == torch.bfloat16:  # the interpreter cannot multiply it in the few-row kernel
        set_phase(layer, "train", backend="decode")
    layer.bias.requires_grad_()
    x, grad = torch.randn(*leading, INPUTS).to(dtype), torch.randn(*leading, OUTPUTS).to(dtype)
    exact_x, exact_bias = x.double().requires_grad_(), bias.double().requires_grad_()
    exact = F.linear(exact_x, weight.dense().double(), exact_bias)
    exact.backward(grad.double())

    x = strided(x.to(any_device)).requires_grad_()
    out = layer(x)
    out.backward(strided(grad.to(any_device)))
    assert (out.dtype, x.grad.dtype, out.shape) == (dtype, dtype, exact.shape)
    for actual, expected in [
        (out.detach(), exact.detach()),
        (x.grad, exact_x.grad),
        (layer.bias.grad, exact_bias.grad),
    ]:
        assert relative_error(actual, expected) < 2 * torch.finfo(dtype).eps


def test_no_rows(weight, device):
    x = torch.zeros(0, 3, INPUTS, device=device, requires_grad=True)
    layer_of(weight, device)(x).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_on_each_device(weight, dtype, device):
    x = torch.randn(3, INPUTS, device=device, requires_grad=True)
    with torch.autocast(device.type, dtype):
        out = layer_of(weight, device, bias=torch.zeros(OUTPUTS))(x)
    out.sum().backward()
    assert (out.dtype, x.grad.dtype) == (dtype, torch.float32)
    assert relative_error(x.grad, weight.dense().sum(0).expand(3, -1)) < 2 * torch.finfo(dtype).eps


def test_tiny_gradients_survive_in_bfloat16(weight, device):
    x = torch.randn(1, INPUTS, device=device, dtype=torch.bfloat16, requires_grad=True)
    out = layer_of(weight, device)(x)
    out.backward(torch.full_like(out, 1e-8))
    assert relative_error(x.grad[0], 1e-8 * weight.dense().sum(0)) < 0.02


def test_backward_keeps_only_the_packed_tensors(weight, device):
    layer, saved = layer_of(weight, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer(torch.randn(3, INPUTS, device=device, requires_grad=True))
    assert [tensor.data_ptr() for tensor in saved] == [parameter.data_ptr() for parameter in layer.parameters()]


@pytest.mark.parametrize(
    "backend", ["aot_eager_decomp_partition", slow("inductor")]
)  # they trace and choose what to save alike
def test_compiles_as_one_graph_that_keeps_no_dense_weight(backend, weight, device):
    layer, saved = layer_of(weight, device, bias=torch.ones(OUTPUTS)), []
    compiled = torch.compile(lambda x: layer(x).tanh(), fullgraph=True, backend=backend)
    for rows in (3, 5):  # the second size recompiles with symbolic shapes
        x = torch.randn(2, rows, INPUTS, device=device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            out = compiled(x)
        expected = F.linear(x, weight.dense().to(device), layer.bias).tanh()
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (out, expected)))
    assert saved and not any(t.is_floating_point() and t.numel() == INPUTS * OUTPUTS for t in saved)


def test_the_operator_is_well_formed(weight, device):
    layer = layer_of(weight, device)
    arguments = (torch.randn(3, INPUTS, device=device), None, list(layer.parameters()), layer._spec, "auto", False)
    assert set(torch.library.opcheck(torch.ops.qtrain.frozen_matmul, arguments).values()) == {"SUCCESS"}


def test_casts_change_the_dtype_and_no_stored_byte(weight):
    layer = layer_of(weight)
    assert layer.dequantize().dtype == torch.float16
    assert layer.bfloat16().dequantize().dtype == torch.bfloat16
    assert torch.equal(layer.half().float().dequantize(), weight.dense())
    assert not any(parameter.is_floating_point() or parameter.requires_grad for parameter in layer.parameters())


def test_survives_copying_pickling_and_a_state_dict(weight):
    layer, file = layer_of(weight), io.BytesIO()
    other = layer_of(Gptq.random(OUTPUTS, INPUTS, act_order=True))
    other.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    for twin in (other, copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin.dequantize(torch.float32), weight.dense())


@pytest.mark.parametrize(
    "use", [lambda w: w + 1, lambda w: w.data, lambda w: setattr(w, "data", 0), torch.Tensor.clone]
)
def test_the_weight_has_a_shape_but_no_values(weight, use):
    layer = layer_of(weight)
    assert (layer.weight.shape, layer.weight.dtype) == ((OUTPUTS, INPUTS), torch.float16)
    with pytest.raises(QtrainError, match=r"qtrain\.merge.*dequantize"):
        use(layer.weight)


def test_a_wrong_input_is_refused(weight):
    with pytest.raises(QtrainError, match=r"\[\.\.\., 64\]"):
        layer_of(weight)(torch.zeros(2, 32))


@pytest.mark.gpu
def test_a_layer_on_another_gpu_than_the_current_one(weight):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert torch.equal(layer_of(weight, "cuda:1").dequantize(torch.float32).cpu(), weight.dense())
