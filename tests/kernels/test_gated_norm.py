import pytest
import torch
import torch.nn.functional as F

from qtrain.errors import QtrainError
from qtrain.ops.gated_norm import gated_rms_norm
from support.compare import FLOATS, assert_rounded_once, strided


def assert_matches_autograd(x, gate, weight):
    leaves = [each for each in (x.requires_grad_(), gate.requires_grad_(), weight) if each.requires_grad]
    out, grad = gated_rms_norm(x, gate, weight, 1e-2), torch.randn_like(x)
    exact = F.rms_norm(x.double(), weight.shape, weight.double(), 1e-2) * F.silu(gate.double())
    assert out.dtype == x.dtype
    assert_rounded_once(out.detach(), exact.detach())
    for pair in zip(*(torch.autograd.grad(each, leaves, grad) for each in (out, exact)), strict=True):
        assert_rounded_once(*pair)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(19, 128), (5, 3, 24), (2, 3, 3, 128), (0, 8)])
def test_matches_autograd_with_a_gate_from_wider_rows(dtype, shape, any_device):
    x = torch.randn(shape, device=any_device).to(dtype)
    wide = torch.randn(*shape[:-2], shape[-2] + 2, shape[-1] + 8, device=any_device).to(dtype)
    assert_matches_autograd(x, wide[..., 2:, 8:], torch.randn(shape[-1], device=any_device))


@pytest.mark.parametrize("is_trained", [False, True])
def test_takes_any_strides_and_a_trained_weight(is_trained, any_device):
    x, gate = map(strided, torch.randn(2, 3, 2, 24, device=any_device))
    assert_matches_autograd(x, gate, strided(torch.randn(24, device=any_device)).requires_grad_(is_trained))


def test_refuses_a_gate_of_another_shape():
    with pytest.raises(QtrainError, match=r"\[2, 8\] with a gate of \[1, 8\]"):
        gated_rms_norm(torch.zeros(2, 8), torch.zeros(1, 8), torch.zeros(8), 1e-6)
