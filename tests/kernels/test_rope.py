import pytest
import torch
from transformers.models.llama.modeling_llama import rotate_half

from qtrain_kernels.rope import rope
from support.compare import FLOATS, assert_rounded_once, strided


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("heads", "head_size", "table_batch"), [(1, 2, 1), (3, 80, 2), (33, 16, 1)])
def test_matches_transformers(dtype, heads, head_size, table_batch, any_device):
    x, grad = (t.transpose(1, 2) for t in torch.randn(2, 2, heads, 5, head_size, device=any_device).to(dtype))
    angles = torch.randn(table_batch, 5, head_size // 2, device=any_device).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    exact_x = x.double().requires_grad_()
    exact = exact_x * cos[:, :, None] + rotate_half(exact_x) * sin[:, :, None]
    exact.backward(grad.double())
    assert_rounded_once(rope(x, cos, sin), exact.detach())
    assert_rounded_once(rope(strided(grad), cos, sin, inverse=True), exact_x.grad)
