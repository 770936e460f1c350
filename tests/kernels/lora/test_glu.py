import pytest
import torch

from qtrain_kernels.glu import ACTIVATIONS
from qtrain_kernels.lora.glu import glu_and_shrink, glu_and_shrink_backward
from support.cases import crossed
from support.compare import FLOATS, assert_rounded_once, relative_error, strided
from support.eight_bit import skip_unless_it_runs


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("sizes", "activation"), crossed([(1, 3, 1), (3, 2100, 17), (1030, 24, 64)], ACTIVATIONS))
def test_matches_autograd(dtype, sizes, activation, any_device):
    rows, width, rank = sizes
    skip_unless_it_runs(any_device, dtype, torch.int8)
    shapes = [(rows, width), (rows, rank), (rows, 2 * width), (rank, width)]
    grad, grad_shrunk, gate_up, A = (strided(torch.randn(shape, device=any_device).to(dtype)) for shape in shapes)
    exact_gate_up, exact_A = gate_up.double().requires_grad_(), A.double().requires_grad_()
    exact = ACTIVATIONS[activation](exact_gate_up[:, :width]) * exact_gate_up[:, width:]
    exact_shrunk = exact @ exact_A.T
    torch.autograd.backward([exact, exact_shrunk], [grad.double(), grad_shrunk.double()])

    product, shrunk = glu_and_shrink(gate_up, A, activation)
    grad_gate_up, grad_A = glu_and_shrink_backward(grad, grad_shrunk, gate_up, A, activation)
    assert_rounded_once(product, exact.detach())
    assert_rounded_once(grad_gate_up, exact_gate_up.grad)
    assert_rounded_once(shrunk, product.double() @ A.double().T)
    assert relative_error(grad_A, exact_A.grad) < max(torch.finfo(dtype).eps, 1e-5)
