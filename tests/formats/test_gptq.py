import pytest
import torch

from qtrain import QtrainError, QuantLinear
from qtrain.formats.gptq import read_gptq
from support.compare import relative_error
from support.gptq import Gptq, pack_bits


def decoded(tensors, bits=4, device="cpu", dtype=torch.float32, **options):
    return QuantLinear.from_gptq(**tensors, bits=bits, **options).to(device).dequantize(dtype).cpu()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("checkpoint_format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("outputs", [12, 64])  # 12 leaves each row of zero points a part-filled word
def test_every_width_and_version_with_zero_points_of_zero(bits, checkpoint_format, outputs):
    weight = Gptq.random(outputs, 96, bits, group_size=40, act_order=True)
    weight.zeros[:, ::3] = 0
    actual = decoded(weight.tensors(checkpoint_format), bits, checkpoint_format=checkpoint_format)
    assert torch.equal(actual, weight.dense())


def test_a_v1_word_as_gptqmodel_writes_it():
    tensors = {"qweight": torch.zeros(1, 8, dtype=torch.int32), "scales": torch.ones(1, 8), "g_idx": None}
    actual = decoded(tensors | {"qzeros": torch.tensor([[0x32875F54]], dtype=torch.int32)})
    assert (-actual[:, 0]).tolist() == [5, 6, 0, 7, 8, 9, 3, 4]


@pytest.mark.parametrize("g_idx", [None, torch.zeros(0, dtype=torch.int32)])
def test_an_absent_g_idx_is_rebuilt(g_idx):
    weight = Gptq.random(8, 64, group_size=16)
    assert torch.equal(decoded(weight.tensors() | {"g_idx": g_idx}), weight.dense())

    short_last_group = Gptq.random(8, 64, group_size=24)
    tensors = short_last_group.tensors() | {"g_idx": g_idx}
    assert torch.equal(decoded(tensors, group_size=24), short_last_group.dense())
    with pytest.raises(QtrainError, match="group_size"):
        decoded(tensors)


def test_groups_of_uneven_size(any_device):
    weight = Gptq.random(8, 64, group_size=16)
    weight.g_idx = torch.randint(1, 4, (64,)).sort().values
    assert torch.equal(decoded(weight.tensors(), device=any_device), weight.dense())


@pytest.mark.parametrize("bits", [3, 4])
@pytest.mark.parametrize("kind", ["in turn", "act-order", "uneven"])
def test_the_checkpoints_own_codes_come_back(bits, kind):
    weight = Gptq.random(8, 96, bits, group_size=40, act_order=kind != "in turn")
    if kind == "uneven":
        weight.g_idx[weight.g_idx.argmin()] = 1
    form, tensors = read_gptq(**weight.tensors(), bits=bits, checkpoint_format="gptq")
    assert (form.act_order, form.is_uneven) == (kind == "act-order", kind == "uneven")
    words, _, _, groups = form.unsorted(tensors)
    assert torch.equal(words, weight.tensors()["qweight"]) and torch.equal(groups, weight.g_idx)


def test_column_major_tensors(any_device):
    weight = Gptq.random(16, 64)
    tensors = {name: t.T.contiguous().T if t.ndim == 2 else t for name, t in weight.tensors().items()}
    assert torch.equal(decoded(tensors, device=any_device), weight.dense())


@pytest.mark.parametrize("scale", [300.0, 1e-9])
def test_weights_beyond_float16(scale, any_device):
    weight = Gptq.random(8, 32, bits=8)
    weight.scales, weight.zeros = torch.full((1, 8), scale), torch.zeros(1, 8, dtype=torch.int64)
    assert relative_error(decoded(weight.tensors(), 8, any_device, torch.bfloat16), weight.dense()) < 2**-7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g_idx": torch.arange(64) // 31}, "g_idx runs from 0 to 2"),
        ({"g_idx": torch.arange(64) // 32 - 1}, "g_idx runs from -1"),
        ({"g_idx": torch.zeros(64)}, "g_idx must be a vector of integers"),
        ({"g_idx": torch.arange(32) // 16}, "qweight has shape"),
        ({"bits": 5}, "5 bits"),
        ({"bits": 8}, "qweight has shape"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"qzeros": pack_bits(torch.zeros(8, 2, dtype=torch.int64), 4)}, "qzeros has shape"),
        ({"qweight": torch.zeros(8, 16, dtype=torch.int16)}, "qweight is torch.int16"),
        ({"scales": torch.ones(16)}, "scales has shape"),
        ({"scales": torch.full((2, 16), torch.nan)}, "NaN"),
        ({"scales": torch.ones(2, 16, requires_grad=True)}, "scales require a gradient"),
        ({"bias": torch.zeros(3)}, "bias has shape"),
    ],
)
def test_bad_tensors_are_refused_by_name(change, message):
    with pytest.raises(QtrainError, match=message):
        QuantLinear.from_gptq(**Gptq.random(16, 64).tensors() | {"bits": 4} | change)
