import pytest
import torch

from qtrain.formats.block_fp8 import round_to_fp8
from qtrain_kernels.block_fp8.matmul import matmul, matmul_reference, quantize_reference, quantize_triton
from support.compare import FLOATS, relative_error, rows_apart


def skip_unless_hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")


def test_each_128_values_have_their_own_scale():
    x = torch.randn(3, 300) * torch.tensor([1e-12, 1, 1e12]).repeat_interleave(128)[:300]
    codes, scales = quantize_reference(x)
    assert (codes.shape, scales.stride()) == ((16, 384), (1, 16))
    restored = codes.float() * scales.repeat_interleave(128, dim=1)
    assert not restored[3:].any() and not restored[:, 300:].any()
    for actual, expected in zip(restored[:3, :300].split(128, dim=1), x.split(128, dim=1), strict=True):
        assert relative_error(actual, expected) < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_kernel_rounds_as_the_reference_does(dtype):
    skip_unless_hopper()
    x = torch.randn(17, 300, dtype=dtype, device="cuda")
    x[1] = 0
    (codes, scales), (expected_codes, expected_scales) = quantize_triton(rows_apart(x)), quantize_reference(x)
    torch.testing.assert_close(scales, expected_scales, rtol=1e-6, atol=0, check_stride=True)
    assert (codes.float() != expected_codes.float()).float().mean() < 0.01  # a tie can fall either way


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 65, 100), (33, 576, 640), (256, 512, 1024)])
def test_the_native_matmul(rows, outputs, inputs, backward):
    skip_unless_hopper()
    form, tensors = round_to_fp8((torch.randn(outputs, inputs) * torch.rand(outputs, 1) * torch.rand(inputs)).cuda())
    weight = form.blocks(tensors)
    weight.scales.mul_(4 * torch.rand_like(weight.scales))
    x = torch.randn(rows, outputs if backward else inputs, device="cuda")
    assert relative_error(matmul(x, weight, backward), matmul_reference(x, weight, backward)) < 1e-3
