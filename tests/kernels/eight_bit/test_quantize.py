"""Every kernel that makes codes."""

import pytest
import torch

from qtrain_kernels.eight_bit.glu import glu_and_quantize, glu_backward_and_quantize
from qtrain_kernels.eight_bit.norm import norm_and_quantize
from qtrain_kernels.eight_bit.quantize import Scheme, quantize
from qtrain_kernels.glu import ACTIVATIONS
from support.cases import crossed
from support.compare import assert_rounded_once, relative_error, rows_apart, strided
from support.eight_bit import MODES, assert_is_quantized_from, restore, scheme_for, skip_unless_it_runs

# Less than a run, ragged, whole runs, and more than one program holds.
WIDTHS = [24, 200, 1088, 16448]


@pytest.fixture(params=MODES, ids=str)
def mode(request, any_device):
    skip_unless_it_runs(any_device, *request.param)
    return any_device, *request.param


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("keeps", [False, True])
def test_quantize(width, keeps, mode):
    device, dtype, codes = mode
    x = (torch.randn(3, width, device=device) * torch.tensor([[1e-2], [1.0], [1e3]], device=device)).to(dtype)
    assert_is_quantized_from(
        quantize((strided if keeps else rows_apart)(x), scheme_for(codes, width, device, keeps)), x, dtype
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zero_rows_stay_zero_and_bad_values_show(mode):
    device, dtype, codes = mode
    x = torch.zeros(3, 200, dtype=dtype, device=device)
    x[1, 5], x[2, 150] = torch.nan, torch.inf
    out = quantize(x, Scheme(codes))
    assert out.scales.isfinite().tolist() == [True, False, False]
    assert not restore(out, 200)[0].any()


def test_keeping_and_rotating_tame_outliers():
    x, loud = torch.randn(64, 512), torch.arange(16) * 7
    x[:, loud] *= 1000
    x[torch.arange(64), torch.randint(200, 512, (64,))] = 40
    quiet = torch.ones(512, dtype=torch.bool).index_fill(0, loud, False)
    restored = restore(quantize(x, Scheme(torch.int8).with_outliers(loud, 512)), 512)
    assert relative_error(restored[:, quiet], x[:, quiet]) < 0.012


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("has_addend", [False, True])
def test_norm(width, has_addend, mode):
    device, dtype, codes = mode
    x, addend = torch.randn(2, 3, width, device=device).to(dtype)
    weight, scheme = torch.randn(width, device=device).to(dtype), scheme_for(codes, width, device)
    out, residual, inv_rms = norm_and_quantize(strided(x), addend if has_addend else None, weight, 1e-5, dtype, scheme)

    assert_rounded_once(residual, x.double() + addend * has_addend)
    exact_inv_rms = (residual.double().square().mean(1) + 1e-5).rsqrt()
    assert_rounded_once(inv_rms, exact_inv_rms)
    assert_is_quantized_from(out, residual * exact_inv_rms[:, None] * weight, dtype)


@pytest.mark.parametrize(("width", "activation"), crossed(WIDTHS, ACTIVATIONS))
def test_glu_in_both_directions(width, activation, mode):
    device, dtype, codes = mode
    gate_up, grad = (torch.randn(3, columns, device=device).to(dtype) for columns in (2 * width, width))
    exact_gate_up = gate_up.double().requires_grad_()
    exact = ACTIVATIONS[activation](exact_gate_up[:, :width]) * exact_gate_up[:, width:]
    exact.backward(grad.double())

    assert_is_quantized_from(
        glu_and_quantize(strided(gate_up), activation, scheme_for(codes, width, device)), exact.detach(), dtype
    )
    assert_is_quantized_from(
        glu_backward_and_quantize(grad, strided(gate_up), activation, Scheme(codes)), exact_gate_up.grad, dtype
    )
