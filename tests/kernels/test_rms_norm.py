import pytest
import torch

from qtrain_kernels.lora.spare_columns import widened
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward
from support.compare import FLOATS, assert_rounded_once, strided


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 64), (37, 100), (3, 4097), (0, 8)])
@pytest.mark.parametrize("residual", [False, True])
def test_matches_autograd(dtype, shape, residual, any_device):
    x, branch, grad_normed, grad_stream = map(strided, torch.randn(4, *shape, device=any_device).to(dtype))
    weight = torch.randn(shape[1], device=any_device).to(dtype)
    originals = [tensor.clone() for tensor in (x, branch, grad_normed, grad_stream)]

    normed, stream, inv_rms = rms_norm(x, branch if residual else None, weight, 1e-5, dtype, margin=residual)
    grad = rms_norm_backward(grad_normed, grad_stream if residual else None, stream, weight, inv_rms, margin=residual)

    exact_stream = stream.double().requires_grad_()
    exact = torch.nn.functional.rms_norm(exact_stream, shape[1:], weight.double(), 1e-5)
    exact.backward(grad_normed.double())
    assert_rounded_once(stream, x.double() + branch * residual)
    assert_rounded_once(normed, exact.detach())
    assert_rounded_once(grad, exact_stream.grad + grad_stream * residual)
    assert all(map(torch.equal, originals, (x, branch, grad_normed, grad_stream)))


def test_the_residual_gradient_may_have_a_margin(any_device):
    x, grad_normed = torch.randn(2, 5, 24, device=any_device)
    saved = x, torch.ones(24, device=any_device), x.square().mean(-1).rsqrt()
    once = rms_norm_backward(grad_normed, None, *saved, margin=True)
    assert widened(once, 25) is not None
    torch.testing.assert_close(rms_norm_backward(grad_normed, once, *saved), 2 * once)


def test_a_float32_stream_stays_float32_under_16_bit_products(any_device):
    x, weight = torch.randn(3, 64, device=any_device), torch.ones(64, device=any_device)
    normed, stream, _ = rms_norm(x, x.half(), weight, 1e-5, torch.float16)
    assert (normed.dtype, stream.dtype) == (torch.float16, torch.float32)
    assert torch.equal(stream, x + x.half())
