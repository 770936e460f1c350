"""A QuantLinear that holds a QuIP# weight."""

import copy

import pytest
import torch
import torch.nn.functional as F

from qtrain import QuantLinear
from qtrain.checkpoints.quip_for_all import QuipForAllSettings
from qtrain.checkpoints.tensors import Tensors
from support.compare import FLOATS, relative_error, strided
from support.eight_bit import skip_unless_it_runs
from support.quip import RESIDUAL_SCALES, Quip

INPUTS, OUTPUTS = 96, 40


def layer_of(weight, device="cpu", bias=None):
    tensors = Tensors.of({f"layer.{name}": tensor for name, tensor in weight.tensors().items()})
    reader = QuipForAllSettings(weight.bits, RESIDUAL_SCALES[weight.bits], True, weight.Wscale.ndim > 0)
    [(_, stored)] = reader.read_weights(tensors, {"layer": (len(weight.SV), len(weight.SU))})
    return QuantLinear(stored, bias, torch.float32).to(device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("leading", "bits"), [((0,), 2), ((), 3), ((2, 16), 4)])
def test_output_and_gradients_match_a_dense_layer(dtype, leading, bits, any_device):
    skip_unless_it_runs(any_device, dtype, None)
    weight, bias = Quip.random(OUTPUTS, INPUTS, bits, per_channel=bits == 4), torch.randn(OUTPUTS)
    x, grad = torch.randn(*leading, INPUTS).to(dtype), torch.randn(*leading, OUTPUTS).to(dtype)
    exact_x = x.double().requires_grad_()
    exact = F.linear(exact_x, weight.dense().double(), bias.double())
    exact.backward(grad.double())

    x = strided(x.to(any_device)).requires_grad_()
    out = layer_of(weight, any_device, bias)(x)
    out.backward(strided(grad.to(any_device)))
    assert (out.dtype, x.grad.dtype, out.shape) == (dtype, dtype, exact.shape)
    for actual, expected in [(out.detach(), exact.detach()), (x.grad, exact_x.grad)] if x.numel() else []:
        assert relative_error(actual, expected) < 2 * max(torch.finfo(dtype).eps, 1e-6)


def test_large_float16_inputs_do_not_overflow_in_the_codes_matmul(device):
    weight, x = Quip.random(64, 1024), 4000 * torch.randn(40, 1024)
    assert relative_error(layer_of(weight, device)(x.to(device, torch.float16)), x @ weight.dense().T) < 2e-3


def test_autocast(device):
    weight, x = Quip.random(OUTPUTS, INPUTS), torch.randn(3, INPUTS, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        out = layer_of(weight, device, torch.zeros(OUTPUTS))(x)
    out.sum().backward()
    assert (out.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(x.grad, weight.dense().sum(0).expand(3, -1)) < 2 * torch.finfo(torch.bfloat16).eps


def test_is_one_graph_that_keeps_only_the_stored_tensors(device):
    weight, saved = Quip.random(OUTPUTS, INPUTS), []
    layer, x = layer_of(weight, device), torch.randn(3, INPUTS, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert relative_error(torch.autograd.grad(out.sum(), x)[0], weight.dense().sum(0).expand(3, -1)) < 1e-5
    assert {tensor.data_ptr() for tensor in saved} == {parameter.data_ptr() for parameter in layer.parameters()}


def test_casts_copies_and_state_dicts_keep_every_stored_bit():
    layer, other = (layer_of(Quip.random(OUTPUTS, INPUTS, 4, per_channel=True)) for _ in range(2))
    other.load_state_dict(layer.state_dict())
    for twin in (other, copy.deepcopy(layer).bfloat16().float()):
        assert torch.equal(twin.dequantize(), layer.dequantize())
