"""Every lossy codec, against float64 arithmetic, for any shape, dtype and magnitude."""

import math

import torch

from qtrain.distributed import (
    per_token_dequant_fp8,
    per_token_quant_fp8,
    qkv_dequant_permute_fp8,
    qkv_permute_quant_fp8,
)
from qtrain.kv import ProductQuantizer
from qtrain_kernels import wire
from qtrain_kernels.eight_bit.quantize import quantize
from support.compare import FLOATS, strided
from support.eight_bit import FP8, MODES, assert_is_quantized_from, scheme_for, skip_unless_it_runs
from support.properties import for_any, st

FEW, WIDTHS, DTYPES = st.integers(1, 3), st.integers(1, 200), st.sampled_from(FLOATS)


def rows_of_every_size(shape, dtype, device):
    """Magnitudes differ from row to row, over most of the dtype's range, and about one row in eight is zero."""
    reach = 10 if dtype == torch.float16 else 60
    sizes = 2.0 ** torch.randint(-reach, reach, (*shape[:-1], 1)) * (torch.rand(*shape[:-1], 1) > 1 / 8)
    return strided((torch.randn(shape) * sizes).to(device, dtype))


def assert_fp8_records(records, restored, x, scale_dtype):
    """The scale puts the row's peak at 448, and each code is within half a step of its value."""
    width, x, records = x.shape[-1], x.double().cpu(), records.view(torch.uint8).cpu()
    codes = records[..., :width].view(FP8).double()
    scales = records[..., width:].flatten().clone().view(scale_dtype).view(*x.shape[:-1], 1).double()
    peaks = x.abs().amax(-1, keepdim=True)
    torch.testing.assert_close(scales, peaks / 448, rtol=torch.finfo(scale_dtype).eps, atol=wire.SMALLEST_SCALE)
    half_steps = torch.exp2((x / scales).abs().clamp(min=2**-6).log2().floor() - 4)
    assert ((codes - x / scales).abs() <= half_steps * (1 + 1e-5)).all()
    assert torch.equal(restored.cpu(), (codes * scales).float())


@for_any(leading=st.lists(FEW, max_size=3), width=WIDTHS, dtype=DTYPES)
def test_fp8_rows(device, leading, width, dtype):
    x = rows_of_every_size([*leading, width], dtype, device)
    records = per_token_quant_fp8(x)
    assert_fp8_records(records, per_token_dequant_fp8(records, torch.float32), x, torch.bfloat16)


@for_any(shape=st.tuples(FEW, FEW, FEW, FEW, WIDTHS), dtype=DTYPES)
def test_fp8_heads(device, shape, dtype):
    x = rows_of_every_size(shape, dtype, device)
    for rank, records in enumerate(qkv_permute_quant_fp8(x, eps=0)):
        restored = qkv_dequant_permute_fp8(records, torch.float32)
        assert_fp8_records(records.transpose(0, 1), restored, x[:, :, rank], torch.float32)


@for_any(shape=st.tuples(FEW, FEW, FEW, FEW, WIDTHS | st.sampled_from([64, 96, 128])), dtype=DTYPES)
def test_int8_records(device, shape, dtype):
    """Rotating keeps lengths, so half a step in each code bounds the length of a row's error."""
    x, form, width = rows_of_every_size(shape, dtype, device), wire.Wire(torch.int8), shape[-1]
    wire.encode(x, records := x.new_empty(*shape[:-1], width + 4, dtype=torch.uint8), form)
    wire.decode(records, restored := x.new_empty(shape, dtype=torch.float32), form)

    peaks = records[..., :width].view(torch.int8).int().abs().amax(-1)
    assert torch.equal(peaks, 127 * x.any(-1).int())
    scales = records[..., width:].flatten().clone().view(torch.float32).view(shape[:-1]).double()
    slack = 1.25 if device.type == "cuda" and dtype == torch.float32 else 1.001  # a GPU rotates float32 as TF32
    bound = slack * scales / 2 * math.sqrt(width / math.gcd(width, 64))
    assert ((restored.double() - x.double()).norm(dim=-1) <= bound).all()


@for_any(rows=st.integers(1, 9), width=st.integers(17, 300), mode=st.sampled_from(MODES), keeps=st.booleans())
def test_the_8_bit_quantization(device, rows, width, mode, keeps):
    skip_unless_it_runs(device, *mode)
    dtype, codes = mode
    x = rows_of_every_size((rows, width), dtype, device)
    assert_is_quantized_from(quantize(x, scheme_for(codes, width, device, keeps)), x, dtype)


@for_any(
    heads=FEW,
    head_size=st.sampled_from([16, 32, 48, 64]),
    channels=st.sampled_from([1, 2, 4, 8]),
    entries=st.integers(1, 256),
    leading=st.lists(st.integers(1, 7), max_size=2),
    dtype=DTYPES,
)
def test_kv_codes_name_the_nearest_entry(device, heads, head_size, channels, entries, leading, dtype):
    codebook = torch.randn(groups := heads * head_size // channels, entries, channels).half()
    quantizer, x = ProductQuantizer(codebook.to(device), head_size), torch.randn(*leading, groups * channels).to(dtype)
    codes = quantizer.encode(strided(x.to(device)))
    chosen = codebook[torch.arange(groups), codes.cpu().long().movedim(0, -1)]
    assert torch.equal(quantizer.decode(codes).cpu(), chosen.flatten(-2))

    vectors = x.double().unflatten(-1, (groups, channels))
    least = (vectors[..., None, :] - codebook).square().sum(-1).amin(-1)
    torch.testing.assert_close((vectors - chosen).square().sum(-1), least, rtol=0, atol=1e-4)
