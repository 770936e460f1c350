import pytest
import torch

from qtrain_kernels.lora.backward import lora_backward
from support.compare import FLOATS, assert_rounded_once, strided


@pytest.mark.parametrize(("M", "N", "R"), [(1, 8, 1), (3, 600, 7), (1030, 24, 16)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_autograd(M, N, R, dtype, any_device, request):
    if dtype == torch.bfloat16 and "interpreter" in request.node.name:
        pytest.skip("the interpreter cannot multiply bfloat16")
    grad, shrunk, B = (torch.randn(shape, device=any_device).to(dtype) for shape in [(M, N + 5), (M, R + 2), (N, R)])
    grad, shrunk = grad[:, 5:], shrunk[:, :R]  # as one linear's columns are
    exact_shrunk, exact_B = (x.double().requires_grad_() for x in (shrunk, B))
    (exact_shrunk @ exact_B.T).backward(grad.double())
    grad_shrunk, grad_B = lora_backward(grad, shrunk, strided(B))
    assert_rounded_once(grad_shrunk, exact_shrunk.grad)
    assert_rounded_once(grad_B, exact_B.grad)
