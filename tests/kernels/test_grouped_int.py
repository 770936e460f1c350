import pytest
import torch

from qtrain_kernels.decode import decode_tiles
from qtrain_kernels.grouped_int import GroupedCodes, decode, tile_decoder
from support.cases import SLOW_TO_INTERPRET, crossed
from support.compare import FLOATS, assert_rounded_once
from support.gptq import Gptq, pack_bits

# Inputs, outputs, group size: smaller than a tile, one past a tile with a short last group, whole tiles, one group.
SHAPES = [(8, 8, 8), (129, 257, 48), (128, 256, 64), (96, 12, 96)]


def stored(weight, group_size, device, index=None):
    order = weight.g_idx.argsort().int() if index == "order" else slice(None)
    tensors = (pack_bits(weight.codes[order], weight.bits), weight.scales, weight.zeros.to(torch.uint8))
    codes = GroupedCodes(*(tensor.to(device) for tensor in tensors), None, weight.bits, group_size)
    return codes._replace(**{index: (order if index == "order" else weight.g_idx).to(device)}) if index else codes


@pytest.mark.parametrize("index", [None, "order", "groups"])
@pytest.mark.parametrize(("bits", "shape"), crossed([2, 3, 4, 8], SHAPES, others=SLOW_TO_INTERPRET), ids=str)
def test_decodes_exactly_along_either_axis(bits, index, shape, any_device):
    inputs, outputs, group_size = shape
    weight = Gptq.random(outputs, inputs, bits, group_size, act_order=bool(index))
    nan = torch.tensor(torch.nan, device=any_device)
    for out in (nan.repeat(inputs, outputs), nan.repeat(outputs, inputs).T):
        decode(out, stored(weight, group_size, any_device, index))
        assert torch.equal(out.T.cpu(), weight.dense())


@pytest.mark.parametrize("block_k", [64, 128])
@pytest.mark.parametrize("group_size", [4, 32, 48, 64, 192])
def test_the_taller_tiles_of_the_8_bit_and_few_row_kernels(block_k, group_size, triton_device):
    weight, out = Gptq.random(20, 300, group_size=group_size), torch.empty(300, 20, device=triton_device)
    decode_tiles(out, tile_decoder(stored(weight, group_size, triton_device))._replace(block_k=block_k))
    assert torch.equal(out.T.cpu(), weight.dense())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("index", [None, "order"])
def test_fills_only_its_slice_of_the_scratch(dtype, transposed, index, any_device):
    weight = Gptq.random(20, 64, act_order=bool(index))
    scratch = torch.zeros((50, 64) if transposed else (64, 50), dtype=dtype, device=any_device)
    scratch = scratch.T if transposed else scratch
    decode(scratch[:, 7:27], stored(weight, 32, any_device, index))
    assert_rounded_once(scratch[:, 7:27].T.cpu(), weight.dense())
    assert not scratch[:, :7].any() and not scratch[:, 27:].any()


@pytest.mark.gpu
def test_offsets_beyond_int32():
    inputs, outputs = 16_384, 131_072 + 256
    words = torch.randint(-(2**31), 2**31 - 1, (inputs // 8, outputs), dtype=torch.int32, device="cuda")
    scales, zeros = torch.ones(1, outputs, device="cuda"), torch.zeros(1, outputs, dtype=torch.uint8, device="cuda")
    out = torch.zeros(inputs, outputs, dtype=torch.bfloat16, device="cuda")
    decode(out, GroupedCodes(words, scales, zeros, None, 4, inputs))
    assert out.numel() > 2**31
    assert torch.equal(out[-1].int(), words[-1] >> 28 & 15)
