"""One layer's rounding, judged by the error of its outputs."""

from functools import partial

import pytest
import torch

from qtrain import QtrainError
from qtrain.checkpoints.tensors import Tensors
from qtrain.formats.base import decode_transposed
from qtrain.quantize.feedback import Feedback
from qtrain.quantize.gptq import CompressedGptq, Gptq
from qtrain.quantize.quip import Quip
from qtrain_kernels.feedback import round_in_steps
from support.compare import relative_error

OUTPUTS, INPUTS = 96, 288


def gptq(bits, group_size=64, act_order=True, symmetric=False):
    return Gptq(bits, group_size, act_order, symmetric, damping=0.01)


def compressed(bits, group_size=32, symmetric=False):
    return CompressedGptq(bits, group_size, True, symmetric, damping=0.01)


def quip(bits):
    return Quip(bits, damping=0.01)


def hessian_of(tokens=2000):
    """Inputs are correlated, and a few are loud."""
    x = torch.randn(tokens, INPUTS) @ (torch.randn(INPUTS, INPUTS) / torch.arange(1, INPUTS + 1)[:, None] ** 0.5)
    x[:, ::50] *= 10
    return x.T @ x / tokens


def quantized(method, weight, hessian, device="cpu"):
    """As a reader of the checkpoint gets it."""
    [stored] = method.quantize([weight.to(device, copy=True)], hessian.to(device), torch.Generator().manual_seed(0))
    tensors = Tensors.of({f"layer.{name}": tensor.cpu() for name, tensor in stored.items()})
    [(_, read)] = method.reader.read_weights(tensors, {"layer": weight.shape})
    assert not tensors.remaining()
    return decode_transposed([read], torch.float32).T


def output_error(rounded, weight, hessian):
    return float(((rounded - weight) @ hessian * (rounded - weight)).sum() / (weight @ hessian * weight).sum())


@pytest.mark.parametrize("step", [1, 8])
def test_each_step_makes_the_best_correction_for_the_errors_so_far(step, device):
    weight, hessian = torch.randn(5, INPUTS).double(), hessian_of().double()
    feedback = Feedback(weight.to(device), hessian.to(device), 0.01, step)
    round_panel = partial(round_in_steps, step=step, nearest=lambda x: (x.round(),) * 2)
    actual = torch.cat([feedback.round(*span, round_panel) for span in [(0, 16), (16, INPUTS)]]).T

    damped, expected = hessian + 0.01 * hessian.diagonal().mean() * torch.eye(INPUTS), weight.clone()
    for first in range(0, INPUTS, step):
        errors = (weight - expected)[:, :first]
        best = weight[:, first:] + torch.linalg.solve(damped[first:, first:], damped[first:, :first] @ errors.T).T
        expected[:, first : first + step] = best[:, :step].round()
    assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize(
    "method",
    [
        *(*map(gptq, (2, 3, 4, 8)), gptq(4, -1, act_order=False), gptq(3, 128, symmetric=True)),
        *(compressed(4), compressed(8, -1, symmetric=True), *map(quip, (2, 3, 4))),
    ],
    ids=str,
)
def test_calibration_at_least_halves_the_outputs_error(method, device):
    weight, hessian = torch.randn(OUTPUTS, INPUTS), hessian_of()
    calibrated, blind = (quantized(method, weight, known, device) for known in (hessian, torch.eye(INPUTS)))
    assert output_error(calibrated, weight, hessian) < output_error(blind, weight, hessian) / 2
    assert relative_error(blind, weight) < 2 ** (1 - method.bits)


@pytest.mark.parametrize(("bits", "published"), [(2, 0.0990), (3, 0.0295), (4, 0.0096)])
def test_quip_reaches_its_codebooks_error_on_heavy_tailed_weights(bits, published, device):
    """The figures are for normal values, which is what the transforms make of any."""
    weight = torch.randn(OUTPUTS, INPUTS) ** 3
    assert relative_error(quantized(quip(bits), weight, torch.eye(INPUTS), device), weight) ** 2 < 1.05 * published


def test_act_order_gains_even_where_groups_are_neighbours(device):
    weight, hessian = torch.randn(OUTPUTS, INPUTS), hessian_of()
    methods = compressed(4), gptq(4, 32, act_order=False)
    ordered, plain = (output_error(quantized(own, weight, hessian, device), weight, hessian) for own in methods)
    assert ordered < plain


@pytest.mark.parametrize("method", [gptq(4), compressed(4), quip(4)], ids=str)
@pytest.mark.parametrize("fault", ["few tokens", "unused inputs", "no input at all", "zero rows", "tiny weights"])
def test_degenerate_layers_round_soundly(method, fault, device):
    weight, hessian = torch.randn(OUTPUTS, INPUTS), hessian_of(3 if fault == "few tokens" else 2000)
    if fault in ("unused inputs", "no input at all"):
        unused = slice(0, 70 if fault == "unused inputs" else None)
        hessian[unused], hessian[:, unused] = 0, 0
    weight[:40] *= fault != "zero rows"
    weight *= 1e-5 if fault == "tiny weights" else 1
    assert relative_error(quantized(method, weight, hessian, device), weight) < 0.2


@pytest.mark.parametrize("method", [gptq(4), quip(2)], ids=str)
def test_a_weight_of_zeros_stays_zero(method):
    assert quantized(method, torch.zeros(OUTPUTS, INPUTS), hessian_of()).abs().max() < 1e-6


def test_too_little_damping_for_a_singular_hessian_is_named():
    with pytest.raises(QtrainError, match=r"singular.*raise damping"):
        quantized(Gptq(4, 64, True, False, 1e-12), torch.randn(OUTPUTS, INPUTS), hessian_of(3))
