import pytest
import torch

from qtrain.formats.base import decode_stacked, decode_transposed
from qtrain.formats.nf4 import nf4_weight
from qtrain_kernels.nf4 import Nested


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("outputs", "inputs", "block"), [(65, 192, 64), (9, 400, 64), (7, 9, 64), (8, 256, 128)])
def test_decodes_as_the_flat_formula_does(outputs, inputs, block, is_nested, any_device):
    codes, table = torch.randint(16, (outputs, inputs), dtype=torch.uint8), torch.randn(16)
    blocks, nested = torch.arange(outputs * inputs).view(codes.shape) // block, None
    stored = scales = torch.rand(blocks.max() + 1)
    if is_nested:
        nested = Nested(torch.rand(256), torch.rand(len(scales) // 4 + 1), torch.rand(1), 4 * block)
        stored = torch.randint(256, scales.shape, dtype=torch.uint8)
        scales = nested.table[stored.long()] * nested.scales[torch.arange(len(stored)) // 4] + nested.offset

    weight = nf4_weight("nf4", codes, table, stored, block, nested)
    weight = weight._replace(tensors=[tensor.to(any_device) for tensor in weight.tensors])
    for decoded in (decode_transposed([weight], torch.float32).T, decode_stacked([weight], torch.float32)):
        torch.testing.assert_close(decoded.cpu(), table[codes.long()] * scales[blocks], rtol=3e-7, atol=0)
