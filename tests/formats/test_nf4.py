import pytest
import torch
from safetensors.torch import load_file

from qtrain import QtrainError, QuantLinear
from qtrain.formats.nf4 import round_to_nf4
from support.compare import relative_error, strided
from support.shared import fixture_folder


def rounded(dense):
    return QuantLinear(round_to_nf4(dense), None, torch.float32)


def assert_same_bytes(one, other):
    assert one.format == other.format
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(one.tensors, other.tensors, strict=True))


@pytest.mark.parametrize("shape", [(130, 256), (9, 400), (7, 75)])
@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e4])
def test_rounding_loses_what_nf4_should(shape, magnitude, device):
    dense = magnitude * torch.randn(shape)
    dense[0] = 0
    decoded = rounded(dense.to(device)).dequantize()
    assert 0.08 < relative_error(decoded, dense) < 0.1  # 0.092 for normal weights
    assert not decoded[0].any()


@pytest.mark.parametrize("value", [0.0, -3.0])
def test_blocks_that_all_have_one_scale(value):
    assert (rounded(torch.full((4, 64), value)).dequantize() == value).all()


def test_the_tables_are_those_of_bitsandbytes():
    stored = load_file(fixture_folder("bnb-nf4-doublequant") / "model.safetensors")
    form, tensors = round_to_nf4(torch.randn(2, 64))
    codes, name = form.codes(tensors), "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(codes.table, stored[f"{name}.quant_map"])
    torch.testing.assert_close(codes.nested.table, stored[f"{name}.nested_quant_map"], atol=0, rtol=3e-7)


def test_strided_weights_and_gradients(device):
    dense = torch.randn(24, 96, device=device)
    for view in (strided(dense), dense.T.contiguous().T):
        assert_same_bytes(round_to_nf4(view), round_to_nf4(dense))
    layer, x = rounded(dense), torch.randn(40, 96, device=device, requires_grad=True)
    grad = torch.randn(40, 48, device=device)[:, ::2]
    torch.testing.assert_close(torch.autograd.grad(layer(x), x, grad)[0], grad @ layer.dequantize())


def test_a_weight_that_is_not_finite_is_refused():
    with pytest.raises(QtrainError, match="NaN"):
        round_to_nf4(torch.tensor([[1.0, torch.inf]]))


@pytest.mark.gpu
def test_every_device_rounds_to_the_same_bytes():
    dense = (0.02 * torch.randn(1024, 4000)).bfloat16()
    assert_same_bytes(round_to_nf4(dense), round_to_nf4(dense.cuda()))
