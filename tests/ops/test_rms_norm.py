import pytest
import torch

from qtrain.ops.rms_norm import Norm
from support.compare import FLOATS, assert_rounded_once, strided

# The same [B, heads, S, D] values, laid out as a model or its attention may hand them over.
LAYOUTS = {
    "contiguous": lambda x: x,
    "heads of qkv": lambda x: torch.nn.functional.pad(x.transpose(1, 2), (0, 0, 1, 2))[:, :, 1:-2].transpose(1, 2),
    "beside a gate": lambda x: torch.cat([x.transpose(1, 2)] * 2, dim=-1).chunk(2, dim=-1)[0].transpose(1, 2),
    "strided": strided,
}


def check(norm, x, grad, dtype=None):
    x, exact_x = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    weight = None if norm.weight is None else norm.offset + norm.weight.double()
    exact = torch.nn.functional.rms_norm(exact_x, x.shape[-1:], weight, norm.eps)
    normed = norm(x, dtype)
    assert normed.dtype == (dtype or x.dtype)
    assert_rounded_once(normed.detach(), exact.detach())
    assert_rounded_once(
        *torch.autograd.grad(normed, x, grad, retain_graph=True), *torch.autograd.grad(exact, exact_x, grad.double())
    )
    return normed


@pytest.mark.parametrize(("offset", "dtype"), list(zip([0.0, 1.0, None], FLOATS, strict=True)))
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("grad_layout", LAYOUTS)
def test_heads_in_any_layout(offset, dtype, layout, grad_layout, any_device):
    x, grad = torch.randn(2, 2, 3, 7, 100, device=any_device).to(dtype)
    weight = torch.randn(100, device=any_device).to(dtype)
    norm = Norm(None, 1e-5) if offset is None else Norm(weight, 1e-5, offset)
    check(norm, LAYOUTS[layout](x), LAYOUTS[grad_layout](grad))


@pytest.mark.parametrize(("batch", "length"), [(2, 5), (1, 5), (2, 1), (1, 1)])
@pytest.mark.parametrize("shape", ["columns", "heads", "transposed"])
def test_a_slice_is_read_in_place_and_the_result_is_dense_in_its_order(batch, length, shape, any_device):
    qkv, grad = torch.randn(2, batch, length, 80, device=any_device)
    x, grad = qkv[..., 16:64], grad[..., :48]
    if shape != "columns":
        x, grad = x.unflatten(-1, (3, 16)), grad.unflatten(-1, (3, 16))
    if shape == "transposed":
        x, grad = x.transpose(1, 2), grad.transpose(1, 2)
    norm = Norm(torch.randn(x.shape[-1], device=any_device), 1e-5, 1.0)

    normed = check(norm, x, grad)
    assert (normed.transpose(1, 2) if shape == "transposed" else normed).is_contiguous()
    assert normed.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()


def test_the_offset_is_added_in_float32(any_device):
    x, grad = torch.randn(2, 3, 64, device=any_device)
    check(Norm(torch.full((64,), 1e-3, dtype=torch.bfloat16, device=any_device), 1e-5, 1.0), x, grad)


def test_the_result_may_have_another_dtype(any_device):
    x, grad = torch.randn(2, 3, 64, device=any_device)
    check(Norm(None, 1e-5), x.half(), grad, torch.float32)


def test_saved_tensors_may_come_back_in_another_layout(any_device):
    x, grad = torch.randn(2, 2, 7, 3, 16, device=any_device).transpose(2, 3)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        check(Norm(None, 1e-5), x, grad)
