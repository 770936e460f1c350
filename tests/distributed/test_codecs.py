"""The four codec functions, on the references and on the kernels, against torch's own rounding to FP8."""

from types import SimpleNamespace

import pytest
import torch

from qtrain import QtrainError
from qtrain.distributed import (
    per_token_dequant_fp8,
    per_token_quant_fp8,
    qkv_dequant_permute_fp8,
    qkv_permute_quant_fp8,
)
from qtrain_kernels import wire
from support.compare import FLOATS, assert_rounded_once, relative_error, strided

FP8 = torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN


@pytest.fixture(params=["with FP8", "without FP8"])
def device(request, any_device, monkeypatch):
    """Cards before Ada have no FP8 instructions, and build the same bytes from integers."""
    if request.param == "without FP8":
        monkeypatch.setattr(wire, "gpu_info", lambda device: SimpleNamespace(capability=(8, 0)))
    elif not (any_device.type == "cuda" and wire.gpu_info(any_device).capability >= (8, 9)):
        pytest.skip("needs FP8 instructions, which the interpreter rounds wrongly")
    return any_device


def records_of(x, scale_dtype, eps=2.0**-126):
    x = x.cpu().double()
    scales = (x.abs().amax(-1, keepdim=True) / 448).float().clamp(min=eps).to(scale_dtype)
    codes = (x / scales.double()).float().clamp(-448, 448).to(FP8)
    return torch.cat([codes.view(torch.uint8), scales.contiguous().view(torch.uint8)], dim=-1)


def values_of(records, scale_dtype):
    codes, scales = (
        records.cpu().view(torch.uint8).split([records.shape[-1] - scale_dtype.itemsize, scale_dtype.itemsize], -1)
    )
    return codes.view(FP8).double() * scales.flatten().clone().view(scale_dtype).view(*codes.shape[:-1], 1)


def through_rows(x):
    return per_token_dequant_fp8(per_token_quant_fp8(x), torch.float32)


def through_heads(x):
    return qkv_dequant_permute_fp8(qkv_permute_quant_fp8(x[None, :, None, None], eps=0)[0], torch.float32)[0, :, 0]


ROUND_TRIPS = pytest.mark.parametrize("round_trip", [through_rows, through_heads])


def hexadecimal(records):
    return bytes(records.view(torch.uint8).flatten().tolist()).hex(" ")


def test_the_bytes_are_those_of_other_tools(device):
    x = torch.tensor([448, -224, 1, 0], dtype=torch.bfloat16, device=device)
    assert hexadecimal(per_token_quant_fp8(x)) == "7e f6 38 00 80 3f"
    assert hexadecimal(qkv_permute_quant_fp8(x.view(1, 1, 1, 1, 4))) == "7e f6 38 00 00 00 80 3f"


# Odd widths put scales at odd addresses; the widest is more than a tile.
@pytest.mark.parametrize("shape", [(1,), (2, 3), (5, 6), (2, 19, 128), (3, 4096), (2, 8200)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_rows(shape, dtype, device):
    x = torch.randn(shape, device=device).to(dtype).requires_grad_()
    records = per_token_quant_fp8(x)
    assert records.dtype == FP8 and torch.equal(records.view(torch.uint8).cpu(), records_of(x, torch.bfloat16))
    out = per_token_dequant_fp8(records, dtype)
    assert out.dtype == dtype and per_token_dequant_fp8(records).dtype == torch.bfloat16
    assert_rounded_once(out.cpu(), values_of(records, torch.bfloat16))


@pytest.mark.parametrize("head_size", [1, 6, 80, 128])
@pytest.mark.parametrize("dtype", FLOATS)
def test_heads_keep_their_order(head_size, dtype, device):
    x = torch.randn(2, 7, 3, 5, head_size, device=device).to(dtype)
    records = qkv_permute_quant_fp8(x)
    assert records.dtype == FP8 and records.is_contiguous()
    assert torch.equal(records.view(torch.uint8).cpu(), records_of(x.permute(2, 1, 0, 3, 4), torch.float32, 1e-6))
    out = qkv_dequant_permute_fp8(received := records.flatten(0, 1), dtype)
    assert out.dtype == dtype and out.is_contiguous()
    assert_rounded_once(out.cpu(), values_of(received, torch.float32).transpose(0, 1))


def test_every_code_and_every_tie(device):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(FP8).float()
    ordered = values[values.isfinite()].sort().values
    ties = (ordered[1:] + ordered[:-1]) / 2
    x = torch.cat([ordered, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    assert torch.equal(per_token_quant_fp8(x.to(device))[:-2].view(torch.uint8).cpu(), x.to(FP8).view(torch.uint8))
    record = torch.cat([codes, torch.ones(1, dtype=torch.bfloat16).view(torch.uint8)]).to(device)
    torch.testing.assert_close(
        per_token_dequant_fp8(record, torch.float32).cpu(), values, rtol=0, atol=0, equal_nan=True
    )


def test_strides_do_not_matter(device):
    x = torch.randn(2, 3, 2, 4, 8, device=device)
    transposed, expanded = x.transpose(1, 3).contiguous().transpose(1, 3), x[:1, :1, :1, :1, :1].expand(x.shape)
    for view in (strided(x), transposed, expanded):
        for encode in (per_token_quant_fp8, qkv_permute_quant_fp8):
            assert torch.equal(encode(view).view(torch.uint8), encode(view.contiguous()).view(torch.uint8))
    heads, rows = qkv_permute_quant_fp8(x)[0], per_token_quant_fp8(x)
    assert torch.equal(qkv_dequant_permute_fp8(heads[:, :, ::2]), qkv_dequant_permute_fp8(heads)[:, :, ::2])
    assert torch.equal(per_token_dequant_fp8(rows[:, 1:, :, ::2]), per_token_dequant_fp8(rows)[:, 1:, :, ::2])


@ROUND_TRIPS
def test_the_error_is_the_same_at_any_magnitude(round_trip, device):
    x = torch.randn(4, 128, device=device)
    for size in (2.0**-33, 2.0**-100, 2.0**100):
        assert torch.equal(round_trip(x * size), round_trip(x) * size)
    assert relative_error(round_trip(x), x) < 0.03


def test_eps_is_the_least_scale(device):
    records = qkv_permute_quant_fp8(torch.full((1, 1, 1, 1, 4), 1e-10, device=device))
    assert (
        records[..., 4:].view(torch.uint8).view(torch.float32) == 1e-6 and not values_of(records, torch.float32).any()
    )


@ROUND_TRIPS
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_spoils_its_row_and_no_other(round_trip, bad, device):
    x = torch.tensor([[1, bad, 2, 3], [0, 0, 0, 0], [448, -224, 1, 0]], device=device)
    out = round_trip(x)
    assert out[0].isnan().all() and torch.equal(out[1:], x[1:])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_value_stays_finite(dtype, device):
    x = torch.tensor([[1, -1]], dtype=dtype, device=device) * torch.finfo(dtype).max
    for out in (through_rows(x), through_heads(x)):
        assert out.to(dtype).isfinite().all() and relative_error(out, x) < 0.01


def test_the_scale_that_encodes_is_the_one_that_decodes(device):
    """With the unrounded scale, which is 0.33% above the stored one, the second value would be a code lower."""
    x = torch.tensor([449.5, 304.5], device=device)
    assert through_rows(x).tolist() == [448, 320]


def test_bytes_decode_as_codes_do(device):
    records = qkv_permute_quant_fp8(torch.randn(2, 3, 1, 2, 8, device=device))[0]
    for decode in (per_token_dequant_fp8, qkv_dequant_permute_fp8):
        torch.testing.assert_close(decode(records.view(torch.uint8)), decode(records), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 3, 2, 2, 8), (2, 0, 2, 2, 8), (2, 3, 0, 2, 8), (2, 3, 2, 0, 8)])
def test_nothing_gives_nothing(shape, device):
    B, S, P, N, D = shape
    x = torch.zeros(shape, device=device)
    assert through_rows(x).shape == shape
    assert qkv_dequant_permute_fp8(qkv_permute_quant_fp8(x).flatten(0, 1)).shape == (B, P * S, N, D)


@pytest.mark.gpu
def test_more_heads_than_a_tile_could_hold():
    x = torch.randn(1, 1, 1, 4097, 256, device="cuda")
    assert torch.equal(qkv_permute_quant_fp8(x).view(torch.uint8).cpu(), records_of(x, torch.float32, 1e-6))


def test_tiles_are_bounded():
    assert {
        (tile := wire.tiling(width, wire.Wire(FP8)))["ROWS"] * tile["BLOCK_D"] <= 8192 for width in (1, 256, 2**20)
    } == {True}


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1] = torch.randn(4096)
    assert relative_error(per_token_dequant_fp8(per_token_quant_fp8(x))[-1], x[-1]) < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: per_token_quant_fp8(torch.zeros(2, 0)), r"last size above 0; got torch.float32 \[2, 0\]"),
        (lambda: per_token_quant_fp8(torch.zeros(())), r"shape \[..., H\]"),
        (lambda: per_token_quant_fp8(torch.zeros(4, dtype=torch.int32)), "got torch.int32"),
        (lambda: qkv_permute_quant_fp8(torch.zeros(1, 2, 3, 4)), r"\[B, S, P, N, D\]"),
        (lambda: qkv_permute_quant_fp8(torch.zeros(1, 1, 2, 3, 4), eps=-1), "eps is -1"),
        (lambda: per_token_dequant_fp8(torch.zeros(2, 6)), "expected float8_e4m3fn or uint8"),
        (lambda: per_token_dequant_fp8(torch.zeros(2, 2, dtype=torch.uint8)), r"H \+ 2"),
        (lambda: per_token_dequant_fp8(torch.zeros(2, 6, dtype=torch.uint8), torch.int8), "dtype is torch.int8"),
        (lambda: qkv_dequant_permute_fp8(torch.zeros(2, 1, 1, 1, 12, dtype=torch.uint8)), r"\[S, B, N, D \+ 4\]"),
    ],
)
def test_what_is_not_a_format_is_refused(call, message):
    with pytest.raises(QtrainError, match=message):
        call()
