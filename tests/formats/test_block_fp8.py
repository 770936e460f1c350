import pytest
import torch

from qtrain import QtrainError, QuantLinear
from qtrain.formats.block_fp8 import round_to_fp8
from support.compare import strided


@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e4])
def test_rounding_is_within_half_a_step_of_each_ragged_block(magnitude, device):
    dense = magnitude * torch.randn(576, 140)
    dense[:128, :128], dense[512:] = 0, dense[512:] * 1e-6  # under its neighbour's scale, that block would vanish
    form, tensors = weight = round_to_fp8(strided(dense.to(device)))
    scales = form.blocks(tensors).scales.cpu()
    assert scales.shape == (5, 2)
    torch.testing.assert_close(scales[4, 1], dense[512:, 128:].abs().max() / 448, atol=0, rtol=1e-6)

    decoded = QuantLinear(weight, None, torch.float32).dequantize().cpu()
    smallest_step = 2**-9 * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:576, :140]
    assert ((decoded - dense).abs() <= 0.501 * torch.maximum(dense.abs() / 8, smallest_step)).all()
    assert not decoded[:128, :128].any()


def test_a_weight_that_is_not_finite_is_refused():
    with pytest.raises(QtrainError, match="NaN"):
        round_to_fp8(torch.tensor([[1.0, torch.inf]]))


@pytest.mark.gpu
def test_every_device_rounds_to_the_same_bytes():
    dense = (0.02 * torch.randn(1000, 4000)).bfloat16()
    on_cpu, on_gpu = round_to_fp8(dense), round_to_fp8(dense.cuda())
    assert all(torch.equal(one, other.cpu()) for one, other in zip(on_cpu.tensors, on_gpu.tensors, strict=True))
