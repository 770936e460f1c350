import pytest
import torch

from qtrain.formats.base import decode_stacked, decode_transposed
from qtrain.formats.fp4 import fp4_weight
from qtrain_kernels.decode import decode_tiles
from qtrain_kernels.eight_bit.decode import decode_and_quantize_tiles
from qtrain_kernels.eight_bit.quantize import quantize
from qtrain_kernels.few_rows import few_rows_matmul
from support.compare import relative_error
from support.eight_bit import assert_is_quantized_from, scheme_for
from support.packed import fp4_layer, fp4_values

pytestmark = pytest.mark.parametrize("group_size", [16, 32], ids=["nvfp4", "mxfp4"])


def drawn(shape, group_size, device):
    stored, dense = fp4_layer(shape, group_size)
    return fp4_weight(*stored.values()).to(device), dense.to(device)


def test_every_code_decodes_exactly_under_every_scale(group_size, any_device):
    if group_size == 16:
        stored = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F], dtype=torch.uint8)
        scales, divisor = stored.view(torch.float8_e4m3fn).double() / 8, torch.tensor([8.0])
    else:
        stored = torch.arange(253, dtype=torch.uint8)
        scales, divisor = 2.0 ** (stored.double() - 127), None
    codes = torch.arange(16).expand(len(stored), 16)
    weight = fp4_weight((codes[:, ::2] + 16 * codes[:, 1::2]).byte(), stored[:, None], divisor).to(any_device)
    assert torch.equal(decode_stacked([weight], torch.float32).double().cpu(), fp4_values(codes) * scales[:, None])


@pytest.mark.parametrize("block_k", [32, 64, 128])
def test_tiles_of_every_height_at_a_ragged_size(group_size, block_k, triton_device):
    weight, dense = drawn((129, 166), group_size, triton_device)
    out = torch.full_like(dense.T, torch.nan, memory_format=torch.contiguous_format)
    decode_tiles(out, weight.format.tile_decoder(weight.tensors)._replace(block_k=block_k))
    torch.testing.assert_close(out.T, dense, rtol=3e-7, atol=0)
    assert torch.equal(out, decode_transposed([weight], torch.float32))


@pytest.mark.parametrize("rows", [3, 40])
def test_the_few_row_matmul(rows, group_size, triton_device):
    (form, tensors), dense = drawn((65, 166), group_size, triton_device)
    x = torch.randn(rows, 200, device=triton_device).half()[:, :166]
    out = few_rows_matmul(x, form.tile_decoder(tensors), 65)
    assert relative_error(out, x.double() @ dense.double().T) < torch.finfo(torch.float16).eps


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.slow
def test_decoding_straight_to_8_bit_codes(group_size, backward, triton_device):
    (form, tensors), dense = drawn((65, 166), group_size, triton_device)
    rows = dense.T if backward else dense
    scheme = scheme_for(torch.int8, rows.shape[1], triton_device, keeps=not backward)
    result = quantize(rows.half(), scheme)
    codes, decoder = result.codes.fill_(99), form.tile_decoder(tensors)
    decode_and_quantize_tiles(codes, rows.shape[1], result.scales, decoder, scheme, torch.float16, backward)
    assert_is_quantized_from(result, rows, torch.float16)
