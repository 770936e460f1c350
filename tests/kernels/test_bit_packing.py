import pytest
import torch

from qtrain_kernels.bit_packing import pack, reorder, unpack
from support.gptq import pack_bits


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("count", [1, 10, 11, 22, 32, 33, 100])
def test_words_are_the_bit_string(bits, count, device):
    codes = torch.randint(2**bits, (count, 5))
    words = pack(codes.to(device), bits)
    assert torch.equal(words.cpu(), pack_bits(codes, bits))
    assert torch.equal(unpack(words, bits, count).cpu(), codes.int())
    rows = torch.randperm(count)
    assert torch.equal(reorder(words, bits, rows.to(device)).cpu(), pack_bits(codes[rows], bits))
