import pytest
import torch
from safetensors.torch import load_file

from qtrain import QtrainError
from qtrain.formats import quip_packing
from qtrain.formats.hadamard_factors import fixed_factor
from qtrain_kernels.quip.codebook import look_up
from support.quip import Quip
from support.shared import fixture_folder

UNCONSTRUCTED = (188, 236)
ORDERS = [order for order in range(12, 253, 8) if order not in UNCONSTRUCTED]


def signs_of(order, is_official):
    return (fixed_factor(order, is_official) * order**0.5).round().to(torch.int8)


def test_the_fixed_factors_are_the_writers_own():
    published = load_file(fixture_folder("quip-hadamard-factors.safetensors"))
    for order in ORDERS:
        assert torch.equal(signs_of(order, is_official=True), published[str(order)]), order
        assert torch.equal(signs_of(order, is_official=False), published.get(f"qfa_{order}", published[str(order)]))


@pytest.mark.parametrize("is_official", [False, True])
def test_the_fixed_factors_are_orthogonal(is_official):
    for factor in (fixed_factor(order, is_official) for order in ORDERS):
        torch.testing.assert_close(factor @ factor.T, torch.eye(len(factor), dtype=torch.float64))


@pytest.mark.parametrize("order", UNCONSTRUCTED)
def test_a_factor_with_no_construction_is_refused(order):
    with pytest.raises(QtrainError, match=f"order {order}"):
        fixed_factor(order, is_official=False)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_packing_in_both_directions(bits):
    weight = Quip.random(5, 96, bits)
    packed = weight.tensors()["Qidxs"]
    torch.testing.assert_close(quip_packing.pack(weight.main, weight.residual), packed)
    torch.testing.assert_close(quip_packing.unpack(packed, bits), (weight.main, weight.residual))


def test_every_official_code_decodes_as_in_the_official_grid():
    grid = load_file(fixture_folder("quip-e8p-grid-official.safetensors"))["grid"]
    # One word for each code, which takes its first slot: the first vector of an even row.
    codes = torch.arange(2**16)
    words = (codes >> 8) + sum((codes >> bit & 1) << 32 + 4 * bit for bit in range(8))
    main, _ = quip_packing.unpack_official(words.view(16, -1), bits=2)
    in_word_order = main[::2, ::2].view(8, -1, 4).transpose(0, 1).flatten()
    assert torch.equal(4 * look_up(in_word_order), grid)
