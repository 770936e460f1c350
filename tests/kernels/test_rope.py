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
    assert_rounded_once(rope(x, cos, sin, x.new_empty(x.shape)), exact.detach())
    assert torch.equal(rope(x, None, None, x.new_empty(x.shape)), x)
    more_heads = x.new_zeros(2, 5, heads + 2, head_size)
    rope(strided(grad), cos, sin, more_heads[:, :, 1:-1], inverse=True)
    assert_rounded_once(more_heads, torch.nn.functional.pad(exact_x.grad, (0, 0, 1, 1)))
