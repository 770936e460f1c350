import pytest
import torch

from qtrain_kernels.swiglu import swiglu, swiglu_backward
from support.compare import FLOATS, assert_rounded_once, strided


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 1025), (0, 8)])
def test_matches_autograd(dtype, rows, width, any_device):
    gate_up = strided(3 * torch.randn(rows, 2 * width, device=any_device).to(dtype))
    grad = strided(torch.randn(rows, width, device=any_device).to(dtype))
    exact_gate_up = gate_up.double().requires_grad_()
    exact = torch.nn.functional.silu(exact_gate_up[:, :width]) * exact_gate_up[:, width:]
    exact.backward(grad.double())

    grad_gate_up, recomputed = swiglu_backward(strided(grad), gate_up)
    assert_rounded_once(swiglu(gate_up), exact.detach())
    assert_rounded_once(recomputed, exact.detach())
    assert_rounded_once(grad_gate_up, exact_gate_up.grad)


@pytest.mark.gpu
def test_offsets_beyond_int32():
    gate_up = torch.randn(2**17 + 1, 2**14, dtype=torch.bfloat16, device="cuda")
    assert gate_up.numel() > 2**31
    assert torch.equal(swiglu(gate_up)[-1:], swiglu(gate_up[-1:].clone()))
