import pytest
import torch
from safetensors.torch import load_file

from qtrain import QtrainError
from qtrain.formats.base import decode_stacked, decode_transposed
from qtrain.formats.gguf import BLOCK_TYPES, gguf_weight
from qtrain.layers.embedding import QuantEmbedding
from qtrain_kernels.decode import decode_tiles
from qtrain_kernels.eight_bit.decode import decode_and_quantize_tiles
from qtrain_kernels.eight_bit.quantize import quantize
from support.eight_bit import assert_is_quantized_from, scheme_for
from support.shared import fixture_folder


def blocks(kind):
    stored = load_file(fixture_folder("gguf-blocks.safetensors"))
    return stored[f"{kind}.raw"], stored[f"{kind}.expected"]


def drawn_weight(kind, outputs, inputs, device):
    """Of any shape, from the fixture's blocks, with its values."""
    raw, expected = blocks(kind)
    size, block_bytes = BLOCK_TYPES[kind][0].block_size, sum(BLOCK_TYPES[kind][1].values())
    picked = torch.randint(expected.numel() // size, (outputs, inputs // size))
    weight = gguf_weight(kind, raw.view(-1, block_bytes)[picked].flatten(1).to(device))
    return weight, expected.view(-1, size)[picked].flatten(1).to(device)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_block_type_gives_ggmls_values_and_stays_packed(kind, any_device):
    raw, expected = blocks(kind)
    weight = gguf_weight(kind, raw.to(any_device))
    assert torch.equal(decode_transposed([weight], torch.float32).T.cpu(), expected)
    assert torch.equal(decode_stacked([weight], torch.float32).cpu(), expected)
    more_bits = {"Q3_K": 1 / 8, "Q4_K": 1 / 8, "Q5_K": 1 / 8, "IQ4_XS": 1 / 16}.get(kind, 0)
    assert sum(plane.nbytes for plane in weight.tensors) == raw.nbytes + expected.numel() * more_bits / 8


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize("block_k", [64, 128])
def test_the_taller_tiles_of_the_8_bit_and_few_row_kernels(kind, block_k, triton_device):
    raw, expected = blocks(kind)
    form, tensors = gguf_weight(kind, raw.to(triton_device))
    out = torch.empty(expected.T.shape, device=triton_device)
    decode_tiles(out, form.tile_decoder(tensors)._replace(block_k=block_k))
    assert torch.equal(out.T.cpu(), expected)


@pytest.mark.parametrize("kind", ["Q5_0", "Q4_K"])
def test_an_odd_number_of_blocks_and_one_output_past_a_tile(kind, any_device):
    weight, expected = drawn_weight(kind, 129, 3 * BLOCK_TYPES[kind][0].block_size, any_device)
    assert torch.equal(decode_stacked([weight], torch.float32), expected)


@pytest.mark.parametrize(("kind", "inputs"), [*((kind, 256) for kind in BLOCK_TYPES), ("Q5_0", 160), ("Q5_1", 192)])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.slow
def test_each_block_type_decodes_straight_to_8_bit_codes(kind, inputs, backward, triton_device):
    (form, tensors), expected = drawn_weight(kind, 129, inputs, triton_device)
    rows = expected.T if backward else expected
    scheme = scheme_for(torch.int8, rows.shape[1], triton_device, keeps=not backward)
    result = quantize(rows.half(), scheme)
    codes, decoder = result.codes.fill_(99), form.tile_decoder(tensors)
    decode_and_quantize_tiles(codes, rows.shape[1], result.scales, decoder, scheme, torch.float16, backward)
    assert_is_quantized_from(result, rows, torch.float16)


@pytest.mark.parametrize("ids", [[[3, 0, 3], [1, 2, 0]], [2], [[]]])
def test_an_embedding_decodes_the_rows_that_are_asked_for(ids, any_device):
    (raw, expected), ids = blocks("Q6_K"), torch.tensor(ids, dtype=torch.long)
    embedding = QuantEmbedding(gguf_weight("Q6_K", raw), torch.bfloat16).to(any_device, torch.float32)
    assert torch.equal(embedding(ids.to(any_device)).cpu(), expected[ids])


def test_damaged_blocks_are_refused():
    with pytest.raises(QtrainError, match="not whole Q4_0 blocks of 18"):
        gguf_weight("Q4_0", torch.zeros(2, 20, dtype=torch.uint8))
    with pytest.raises(QtrainError, match="NaN or infinity"):
        gguf_weight("Q4_0", torch.full((2, 18), 0xFC, dtype=torch.uint8))
