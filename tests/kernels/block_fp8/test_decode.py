import pytest
import torch

from qtrain.formats.base import decode_stacked, decode_transposed
from qtrain.formats.block_fp8 import block_fp8_weight


@pytest.mark.parametrize(
    ("shape", "block"), [((192, 130), (128, 128)), ((65, 100), (1, 32)), ((20, 300), (8, 48)), ((9, 200), (1, 200))]
)
def test_every_code_decodes_exactly_in_ragged_blocks(shape, block, any_device):
    finite = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    codes = finite[torch.randperm(shape[0] * shape[1]) % len(finite)].view(shape).view(torch.float8_e4m3fn)
    scales = torch.rand(-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    expected = codes.float() * torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]

    weight = block_fp8_weight(codes.to(any_device), scales.to(any_device), block)
    assert torch.equal(decode_transposed([weight], torch.float32).T.cpu(), expected)
    assert torch.equal(decode_stacked([weight], torch.float32).cpu(), expected)
