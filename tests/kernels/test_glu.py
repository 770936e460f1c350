import pytest
import torch

from qtrain_kernels.glu import ACTIVATIONS, glu, glu_backward
from support.compare import FLOATS, assert_rounded_once, strided


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")  # of the sigmoid's exponential, which then gives 0
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 1025), (0, 8)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matches_autograd(dtype, rows, width, activation, any_device):
    gate_up = strided(3 * torch.randn(rows, 2 * width, device=any_device).to(dtype))
    grad = strided(torch.randn(rows, width, device=any_device).to(dtype))
    exact_gate_up = gate_up.double().requires_grad_()
    exact = ACTIVATIONS[activation](exact_gate_up[:, :width]) * exact_gate_up[:, width:]
    exact.backward(grad.double())

    grad_gate_up, recomputed = glu_backward(strided(grad), gate_up, activation)
    assert_rounded_once(glu(gate_up, activation), exact.detach())
    assert_rounded_once(recomputed, exact.detach())
    assert_rounded_once(grad_gate_up, exact_gate_up.grad)


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_large_gates_are_wholly_shut_or_open(activation, any_device):
    gate_up = torch.tensor([[-6e4, -200, 200, 6e4, 1, 1, 1, 1]], device=any_device)
    grad_gate_up, product = glu_backward(torch.ones(1, 4, device=any_device), gate_up, activation)
    torch.testing.assert_close(product.cpu(), torch.tensor([[0, 0, 200, 6e4]]))
    torch.testing.assert_close(grad_gate_up.cpu(), torch.tensor([[0, 0, 1, 1, 0, 0, 200, 6e4]]))


@pytest.mark.gpu
def test_offsets_beyond_int32():
    gate_up = torch.randn(2**17 + 1, 2**14, dtype=torch.bfloat16, device="cuda")
    assert gate_up.numel() > 2**31
    assert torch.equal(glu(gate_up, "silu")[-1:], glu(gate_up[-1:].clone(), "silu"))
