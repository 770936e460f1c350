import pytest
import torch

from qtrain import QtrainError
from qtrain.formats.base import decode_transposed
from qtrain.formats.grouped_int import round_to_nearest


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("magnitude", [1e-5, 1.0, 1e3])
def test_rounding_is_within_half_a_step(bits, magnitude):
    dense = magnitude * torch.randn(6, 75)
    dense[0], dense[1], dense[2] = 0, dense[1].abs(), magnitude  # no range, no negative weight, one value
    error = (decode_transposed([round_to_nearest(dense, bits, 32)], torch.float32).T - dense).abs()
    for group, group_error in zip(dense.split(32, dim=1), error.split(32, dim=1), strict=True):
        step = (group.amax(1).clamp(min=0) - group.amin(1).clamp(max=0)) / (2**bits - 1)
        stored_step = step * (1 + 2**-9) + 2**-24  # a float16 scale, rounded up
        assert (group_error.amax(1) <= stored_step / 2).all()
    assert not error[0].any()


def test_a_weight_that_is_not_finite_is_refused():
    with pytest.raises(QtrainError, match="NaN"):
        round_to_nearest(torch.tensor([[1.0, torch.inf]]), 4, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8])
def test_every_device_rounds_to_the_same_bytes(bits):
    dense = (0.02 * torch.randn(1024, 4096)).bfloat16()
    on_cpu, on_gpu = round_to_nearest(dense, bits, 32), round_to_nearest(dense.cuda(), bits, 32)
    assert all(torch.equal(one, other.cpu()) for one, other in zip(on_cpu.tensors, on_gpu.tensors, strict=True))
