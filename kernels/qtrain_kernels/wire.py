"""Turns each row of a tensor into a record of bytes for another rank, and back.

    record   uint8 [D + 2 or 4]   D codes, then a little-endian scale; no header and no padding
    scale    bfloat16 or float32  max(abs(row)) over the largest code, or `Wire.least_scale` if that is more
    codes    e4m3 or int8         row / scale, to the nearest even code; the scale is the stored one

int8 rows are first multiplied, in runs of up to 64, by a Hadamard matrix of ones and minus ones, which spreads their
peaks. A row that holds NaN or infinity gets NaN for its scale, so all of it decodes as NaN.

Values are `[P, S, B, N, D]` with any strides, so a permutation costs nothing. Records are dense but for the first axis.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.quantize import LARGEST_CODE, ORDER, hadamard, rotate
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, gpu_info, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2

SMALLEST_SCALE = 2.0**-126  # only so that zero rows divide, and no scale is subnormal
_LARGEST_PEAK = 448 * 145 * 2.0**112  # the next bfloat16 scale would decode as infinity
_TILE, _WIDEST_TILE = 2048, 8192


class Wire(NamedTuple):
    codes: torch.dtype
    scale: torch.dtype = torch.float32
    least_scale: float = SMALLEST_SCALE

    def record_bytes(self, width: int) -> int:
        return width + self.scale.itemsize


def _run_length(width: int) -> int:
    return math.gcd(width, ORDER)


@functools.cache
def _signs(run: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """64 by 64, with a Hadamard matrix for each run on the diagonal. Its square is `run` times the identity."""
    with torch.inference_mode(False):  # it outlives the call
        return torch.block_diag(*[hadamard(device, dtype)[:run, :run].sign()] * (ORDER // run))


def _rotate_reference(rows: Tensor) -> Tensor:
    run = _run_length(rows.shape[-1])
    with torch.autocast(rows.device.type, enabled=False):
        return (rows.unflatten(-1, (-1, run)) @ _signs(run, rows.device, rows.dtype)[:run, :run]).flatten(-2)


def encode_reference(values: Tensor, records: Tensor, wire: Wire) -> None:
    is_int8, largest = wire.codes == torch.int8, LARGEST_CODE[wire.codes]
    rows = _rotate_reference(values.float()) if is_int8 else values.float()
    peaks = rows.abs().amax(-1, keepdim=True)
    # By a tensor, since a GPU multiplies by a number's reciprocal instead.
    scales = (peaks.clamp(max=_LARGEST_PEAK) / torch.full_like(peaks, largest)).clamp(min=wire.least_scale)
    scales = scales.where(peaks.isfinite(), torch.nan).to(wire.scale)
    steps = (rows / scales).clamp_(-largest, largest)
    records[..., : rows.shape[-1]] = (steps.round_() if is_int8 else steps).to(wire.codes).view(torch.uint8)
    records[..., rows.shape[-1] :] = scales.flatten().view(torch.uint8).view(*scales.shape[:-1], wire.scale.itemsize)


def decode_reference(records: Tensor, values: Tensor, wire: Wire) -> None:
    width = values.shape[-1]
    rows = records[..., :width].view(wire.codes).float()
    scales = records[..., width:].flatten().clone().view(wire.scale).float().view(*rows.shape[:-1], 1)
    values.copy_(_rotate_reference(rows) * (scales / _run_length(width)) if wire.codes == torch.int8 else rows * scales)


@jit
def _locate(
    strides: Index, parts: Index, count: Index, B: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Index, Block, Block, Block]:
    """This program's part, its rows in that part, their offsets among the values, and which of them exist."""
    part = (tl.program_id(0) % parts).to(tl.int64)  # the fastest, since one token's parts lie side by side
    row = tl.program_id(0) // parts * ROWS + tl.arange(0, ROWS)
    s, b, n = (row // (B * N)).to(tl.int64), (row // N % B).to(tl.int64), (row % N).to(tl.int64)
    return part, row.to(tl.int64), part * strides[0] + s * strides[1] + b * strides[2] + n * strides[3], row < count


@jit
def _rotated(rows: Block, signs_ptr: Pointer) -> Block:
    if signs_ptr is not None:
        rows = tl.reshape(rotate(tl.reshape(rows, (rows.numel // 64, 64)), signs_ptr), rows.shape)
    return rows.to(tl.float32)


@jit
def _divide(rows: Block, scale: Block) -> Block:
    """Correctly rounded, as 16-bit inputs often land on ties, yet with only one true division a row."""
    reciprocal = tl.div_rn(1.0, scale)
    estimate = rows * reciprocal
    return tl.fma(tl.fma(estimate, scale, rows * -1.0), reciprocal * -1.0, estimate)  # these signs keep a zero's


@jit
def _to_e4m3(steps: Block, HAS_FP8: tl.constexpr) -> Block:
    if HAS_FP8:
        codes = steps.to(tl.float8e4nv).to(tl.uint8, bitcast=True)  # saturates
    else:
        size = tl.minimum(tl.abs(steps), 448.0)
        binade = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
        # Adding a number 2**20 times larger rounds to three bits of fraction, and leaves their count in the low bits.
        anchor = binade + (20 << 23)
        count = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
        sign = (steps.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (sign | ((binade >> 20) - ((127 - 6) << 3) + count)).to(tl.uint8)
    return codes


@jit
def _from_e4m3(codes: Block, HAS_FP8: tl.constexpr) -> Block:
    if HAS_FP8:
        steps = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = codes.to(tl.int32)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        steps = tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256)  # the biases are 15 and 7
    return steps


@jit
def _encode_kernel(
    values_ptr: Pointer,
    records_ptr: Pointer,
    signs_ptr: Pointer,
    strides: Index,
    part_bytes: Index,
    parts: Index,
    count: Index,
    least_scale: float,
    B: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    part, row, offset, exists = _locate(strides, parts, count, B, N, ROWS)
    record = records_ptr + part * part_bytes + row * (D + SCALE_BYTES)

    peak = tl.zeros((ROWS,), tl.int32)  # magnitudes keep their order as integers, and NaN is then the largest
    for first in range(0, D, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
        inside = exists[:, None] & (d < D)
        rows = _rotated(tl.load(values_ptr + offset[:, None] + d * strides[4], mask=inside, other=0.0), signs_ptr)
        peak = tl.maximum(peak, tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1))
    capped = tl.minimum(peak, 0x7F7DC000).to(tl.float32, bitcast=True)  # _LARGEST_PEAK
    bits = tl.maximum(tl.div_rn(capped, 448.0 if signs_ptr is None else 127.0), least_scale).to(tl.int32, bitcast=True)
    if SCALE_BYTES == 2:
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    bits = tl.where(peak < 0x7F800000, bits, 0x7FC00000)

    for first in range(0, D, BLOCK_D):  # a row that fits one tile is read once: the compiler merges the loads
        d = first + tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
        inside = exists[:, None] & (d < D)
        rows = _rotated(tl.load(values_ptr + offset[:, None] + d * strides[4], mask=inside, other=0.0), signs_ptr)
        steps = _divide(rows, bits.to(tl.float32, bitcast=True)[:, None])
        if signs_ptr is None:
            codes = _to_e4m3(steps, HAS_FP8)
        else:
            codes = (tl.clamp(steps, -127.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)
        tl.store(record[:, None] + d, codes, mask=inside)
    byte = tl.arange(0, SCALE_BYTES)[None, :]  # one by one, since a scale may start at any address
    tl.store(
        record[:, None] + D + byte, (bits[:, None] >> 8 * (4 - SCALE_BYTES + byte)).to(tl.uint8), mask=exists[:, None]
    )


@jit
def _decode_records_kernel(
    values_ptr: Pointer,
    records_ptr: Pointer,
    signs_ptr: Pointer,
    strides: Index,
    part_bytes: Index,
    parts: Index,
    count: Index,
    run: Index,
    B: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    part, row, offset, exists = _locate(strides, parts, count, B, N, ROWS)
    record = records_ptr + part * part_bytes + row * (D + SCALE_BYTES)

    bits = tl.zeros((ROWS,), tl.int32)
    for byte in tl.static_range(SCALE_BYTES):
        bits |= tl.load(record + D + byte, mask=exists, other=0).to(tl.int32) << 8 * (4 - SCALE_BYTES + byte)
    scale = bits.to(tl.float32, bitcast=True)[:, None]

    for first in range(0, D, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
        inside = exists[:, None] & (d < D)
        codes = tl.load(record[:, None] + d, mask=inside, other=0)
        if signs_ptr is None:
            rows = _from_e4m3(codes, HAS_FP8) * scale
        else:
            rows = _rotated(codes.to(tl.int8, bitcast=True), signs_ptr) * (scale / run)
        tl.store(values_ptr + offset[:, None] + d * strides[4], rows, mask=inside)


def tiling(width: int, wire: Wire) -> dict[str, int]:
    tile = _WIDEST_TILE if wire.codes == torch.int8 else _TILE  # so that more rows share a load of the Hadamard matrix
    block_d = min(max(ORDER, next_power_of_2(width)), _WIDEST_TILE)  # no run of 64 may hold two rows
    return {"ROWS": max(1, tile // block_d), "BLOCK_D": block_d}


def _launch(kernel: Any, values: Tensor, records: Tensor, wire: Wire, signs_dtype: torch.dtype, last: float) -> None:
    assert records.dtype == torch.uint8 and records[:1].is_contiguous()
    P, S, B, N, D = values.shape
    signs = _signs(_run_length(D), values.device, signs_dtype) if wire.codes == torch.int8 else None
    options = tiling(D, wire) | {"B": B, "N": N, "D": D, "SCALE_BYTES": wire.scale.itemsize}
    options["HAS_FP8"] = gpu_info(values.device).capability >= (8, 9)
    grid = (P * ceil_div(S * B * N, options["ROWS"]),)
    launch(kernel, grid, values, records, signs, values.stride(), records.stride(0), P, S * B * N, last, **options)


@dispatch(encode_reference)
def encode(values: Tensor, records: Tensor, wire: Wire) -> None:
    _launch(_encode_kernel, values, records, wire, values.dtype, wire.least_scale)


@dispatch(decode_reference)
def decode(records: Tensor, values: Tensor, wire: Wire) -> None:
    _launch(_decode_records_kernel, values, records, wire, torch.float16, _run_length(values.shape[-1]))
