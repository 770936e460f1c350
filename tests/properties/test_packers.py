"""Every packer, against the independent writers in `support` and the gguf package, for any shape and setting."""

import numpy as np
import pytest
import torch

from qtrain import QtrainError, QuantLinear
from qtrain.checkpoints.auto_round import AutoRoundSettings
from qtrain.checkpoints.awq import AwqSettings
from qtrain.checkpoints.bitsandbytes import BitsandbytesSettings
from qtrain.checkpoints.block_fp8 import BlockFp8Settings
from qtrain.checkpoints.compressed_tensors import CompressedTensorsSettings
from qtrain.checkpoints.rounding import ROUNDINGS
from qtrain.checkpoints.tensors import Tensors
from qtrain.formats import quip_packing
from qtrain.formats.base import Weight, decode_transposed
from qtrain.formats.gguf import BLOCK_TYPES, gguf_weight, with_codes
from qtrain.formats.gptq import read_gptq, write_gptq
from qtrain_kernels.bit_packing import pack, unpack
from support import packed
from support.gguf_files import gguf
from support.gptq import Gptq, pack_bits
from support.properties import for_any, st
from support.quip import Quip, random_codes

SIZES, GROUP_SIZES = st.integers(1, 100), st.integers(1, 130)
SHAPES, GPTQ_BITS, QUIP_BITS = st.tuples(SIZES, SIZES), st.sampled_from([2, 3, 4, 8]), st.integers(2, 4)


def decoded(weight):
    return decode_transposed([weight], torch.float32).T.cpu()


def assert_reads_and_writes_back(settings, tensors, expected, tolerance=0.0):
    stored = {f"layer.{name}": tensor for name, tensor in tensors.items()}
    ((_, weight),) = settings.read_weights(unread := Tensors.of(stored), {"layer": tuple(expected.shape)})
    assert not unread.remaining()
    torch.testing.assert_close(decoded(weight), expected, rtol=tolerance, atol=0)
    name, codes = settings.stored_codes("layer", weight, Tensors.of(stored))
    assert codes.dtype == stored[name].dtype and codes.shape == stored[name].shape
    assert torch.equal(*(tensor.flatten().clone().view(torch.uint8) for tensor in (codes, stored[name])))


@for_any(shape=SHAPES, bits=st.integers(1, 8))
def test_bit_packing(shape, bits):
    codes = torch.randint(2**bits, shape)
    assert torch.equal(words := pack(codes, bits), pack_bits(codes, bits))
    assert torch.equal(unpack(words, bits, len(codes)), codes.int())


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@for_any(shape=SHAPES, bits=GPTQ_BITS, group_size=GROUP_SIZES, act_order=st.booleans())
def test_gptq(layout, device, shape, bits, group_size, act_order):
    weight = Gptq.random(*shape, bits, group_size, act_order)

    def assert_reads(tensors):
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        assert torch.equal(decoded(read_gptq(**tensors, bits=bits, checkpoint_format=layout)), weight.dense())

    assert_reads(weight.tensors(layout))
    weight.zeros.clamp_(min=int(layout == "gptq"))
    assert_reads(written := write_gptq(weight.codes, weight.scales, weight.zeros, weight.g_idx, bits, layout))
    assert torch.equal(written["qweight"], weight.tensors(layout)["qweight"])


@for_any(eights=st.integers(1, 12), inputs=SIZES, group_size=GROUP_SIZES)
def test_awq(eights, inputs, group_size):
    settings = AwqSettings.parse(packed.AWQ | {"group_size": group_size})
    assert_reads_and_writes_back(settings, *packed.awq_layer((8 * eights, inputs), group_size))


@for_any(
    shape=SHAPES, bits=st.sampled_from([4, 8]), group_size=GROUP_SIZES, symmetric=st.booleans(), act_order=st.booleans()
)
def test_compressed_tensors(shape, bits, group_size, symmetric, act_order):
    scheme = {"num_bits": bits, "group_size": group_size, "symmetric": symmetric, "actorder": act_order and "group"}
    settings = CompressedTensorsSettings.parse(packed.compressed_tensors(scheme))
    assert_reads_and_writes_back(settings, *packed.compressed_layer(shape, bits, group_size, symmetric, act_order))


@for_any(shape=SHAPES, block=st.tuples(GROUP_SIZES, GROUP_SIZES))
def test_compressed_fp8(shape, block):
    scheme = packed.BLOCK_FP8 | {"block_structure": list(block)}
    settings = CompressedTensorsSettings.parse(packed.compressed_tensors(scheme))
    assert_reads_and_writes_back(settings, *packed.compressed_bytes_layer(shape, block=block))


@for_any(shape=SHAPES, size=st.none() | GROUP_SIZES, symmetric=st.booleans())
def test_compressed_int8(shape, size, symmetric):
    scheme = packed.W8A8 | {"symmetric": symmetric, "strategy": "group" if size else "channel", "group_size": size}
    settings = CompressedTensorsSettings.parse(packed.compressed_tensors(scheme))
    assert_reads_and_writes_back(settings, *packed.compressed_bytes_layer(shape, torch.int8, (1, size), symmetric))


@for_any(outputs=SIZES, pairs=SIZES, group_size=st.sampled_from([16, 32]))
def test_nvfp4_and_mxfp4(outputs, pairs, group_size):
    scheme = packed.NVFP4 if group_size == 16 else packed.MXFP4
    settings = CompressedTensorsSettings.parse(packed.compressed_tensors(scheme))
    assert_reads_and_writes_back(settings, *packed.fp4_layer((outputs, 2 * pairs), group_size), 3e-7)


@for_any(shape=SHAPES, bits=GPTQ_BITS, group_size=GROUP_SIZES)
def test_auto_round(shape, bits, group_size):
    settings = AutoRoundSettings.parse(packed.AUTO_ROUND | {"bits": bits, "group_size": group_size})
    assert_reads_and_writes_back(settings, *packed.auto_round_layer(shape, bits, group_size))


@for_any(shape=SHAPES, kind=st.sampled_from(["nf4", "fp4"]), block=GROUP_SIZES, nested=st.none() | st.integers(1, 300))
def test_nf4_and_fp4(shape, kind, block, nested):
    tensors, expected = packed.bitsandbytes_layer(shape, kind, block, nested)
    if expected.numel() % 2:
        tensors["weight"][-1] &= 0xF0  # the spare nibble, which bitsandbytes leaves at zero
    assert_reads_and_writes_back(BitsandbytesSettings(kind), tensors, expected, 1e-6)


@for_any(
    shape=SHAPES,
    block=st.tuples(GROUP_SIZES, GROUP_SIZES),
    scale_dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]),
)
def test_block_fp8(shape, block, scale_dtype):
    settings = BlockFp8Settings.parse(packed.FP8 | {"weight_block_size": list(block)})
    assert_reads_and_writes_back(settings, *packed.fp8_layer(shape, block, scale_dtype))


# The worst error as a share of the largest weight: half of the widest step. NF4's scales are rounded too.
@pytest.mark.parametrize(("name", "share"), {"int4": 1 / 15, "int8": 1 / 255, "fp8": 1 / 28, "nf4": 0.17}.items())
@for_any(shape=st.tuples(SIZES, st.integers(1, 300)), exponent=st.integers(-8, 8), shift=st.sampled_from([0, 5, -5]))
def test_rounding_is_close_and_the_same_on_every_device(name, share, device, shape, exponent, shift):
    dense = (torch.randn(shape) + shift) * 2.0**exponent
    weight = ROUNDINGS[name](dense.to(device))
    assert (decoded(weight) - dense).abs().max() <= 1.01 * share * dense.abs().max()
    assert all(map(torch.equal, [tensor.cpu() for tensor in weight.tensors], ROUNDINGS[name](dense).tensors))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@for_any(examples=8, rows=st.integers(1, 9), blocks=st.integers(1, 5))
def test_gguf_blocks(kind, device, rows, blocks):
    """Any bytes are a block, if its float16 scales are finite."""
    parts = [
        torch.randn(rows, blocks, 1).half().view(torch.uint8)
        if name in ("d", "m")
        else torch.randint(256, (rows, blocks, size), dtype=torch.uint8)
        for name, size in BLOCK_TYPES[kind][1].items()
    ]
    stored = torch.cat(parts, dim=2).flatten(1)

    def by_the_package(rows):
        return torch.from_numpy(np.array(gguf.dequantize(rows.cpu().numpy(), gguf.GGMLQuantizationType[kind])))

    form, planes = weight = gguf_weight(kind, stored.to(device))
    assert torch.equal(decoded(weight), by_the_package(stored))
    grid = form.grid(planes)
    assert torch.equal(with_codes(kind, stored, grid.codes).cpu(), stored)
    other = grid.codes.flip(1)
    assert torch.equal(by_the_package(with_codes(kind, stored, other)), decoded(Weight(form, grid.store(other))))


@for_any(rows=st.slices(9), is_gguf=st.booleans())
def test_a_slice_of_a_packed_weight_is_a_decoded_copy(device, rows, is_gguf):
    dense = torch.randn(9, 64)
    stored = torch.from_numpy(gguf.quantize(dense.numpy(), gguf.GGMLQuantizationType.Q5_1))
    weight = gguf_weight("Q5_1", stored) if is_gguf else ROUNDINGS["nf4"](dense)
    expected, layer = decoded(weight), QuantLinear(weight, None, torch.float32).to(device)
    rows = slice(rows.start, rows.stop, abs(rows.step or 1))  # torch has no negative steps
    torch.testing.assert_close(layer.weight[rows].cpu(), expected[rows], rtol=1e-6, atol=0)
    with pytest.raises(QtrainError, match="no dense weight"):
        layer.weight[rows] += 1


def assert_same_codes(actual, expected):
    for codes, wanted in zip(actual, expected, strict=True):
        assert codes is wanted is None or torch.equal(codes, wanted)


def quip_of(codes, bits):
    return Quip(bits, *codes, *[torch.ones(1)] * 3, None, None)


@for_any(rows=SIZES, runs=st.integers(1, 9), bits=QUIP_BITS)
def test_quip_for_all(rows, runs, bits):
    codes = random_codes(rows, 32 * runs, bits)
    words = quip_packing.pack(*codes)
    assert torch.equal(words, quip_of(codes, bits).tensors()["Qidxs"])
    assert_same_codes(quip_packing.unpack(words, bits), codes)


@for_any(tiles=st.tuples(st.integers(1, 5), st.integers(1, 5)), bits=QUIP_BITS)
def test_official_quip(tiles, bits):
    main, residual = random_codes(16 * tiles[0], 64 * tiles[1], bits)
    words = quip_packing.pack_official(main, residual)
    assert torch.equal(words[:, : 2 * tiles[1]], quip_of((main, None), 2).official_tensors()["Qidxs"])
    assert_same_codes(quip_packing.unpack_official(words, bits), (main, residual))
