import pytest
import torch

from qtrain_kernels.lora.spare_columns import widened
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward
from support.compare import FLOATS, assert_rounded_once, strided


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 64), (37, 100), (3, 4097), (0, 8)])
@pytest.mark.parametrize("adds", [False, True])
def test_matches_autograd(dtype, shape, adds, any_device):
    x, addend, grad_normed, grad_residual = map(strided, torch.randn(4, *shape, device=any_device).to(dtype))
    weight = torch.randn(shape[1], device=any_device).to(dtype)
    originals = [tensor.clone() for tensor in (x, addend, grad_normed, grad_residual)]

    normed, residual, inv_rms = rms_norm(x, addend if adds else None, weight, 1e-5, dtype, spare_columns=adds)
    grad = rms_norm_backward(
        grad_normed, grad_residual if adds else None, residual, weight, inv_rms, spare_columns=adds
    )

    exact_residual = residual.double().requires_grad_()
    exact = torch.nn.functional.rms_norm(exact_residual, shape[1:], weight.double(), 1e-5)
    exact.backward(grad_normed.double())
    assert_rounded_once(residual, x.double() + addend * adds)
    assert_rounded_once(normed, exact.detach())
    assert_rounded_once(grad, exact_residual.grad + grad_residual * adds)
    assert all(map(torch.equal, originals, (x, addend, grad_normed, grad_residual)))


def test_the_residual_gradient_may_have_spare_columns(any_device):
    x, grad_normed = torch.randn(2, 5, 24, device=any_device)
    saved = x, torch.ones(24, device=any_device), x.square().mean(-1).rsqrt()
    once = rms_norm_backward(grad_normed, None, *saved, spare_columns=True)
    assert widened(once, 25) is not None
    torch.testing.assert_close(rms_norm_backward(grad_normed, once, *saved), 2 * once)


def test_a_float32_residual_stays_float32_under_16_bit_matmuls(any_device):
    x, weight = torch.randn(3, 64, device=any_device), torch.ones(64, device=any_device)
    normed, residual, _ = rms_norm(x, x.half(), weight, 1e-5, torch.float16)
    assert (normed.dtype, residual.dtype) == (torch.float16, torch.float32)
    assert torch.equal(residual, x + x.half())
