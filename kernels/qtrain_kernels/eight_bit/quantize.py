"""Rounds each row of a matrix to 8 bits, in a form that keeps matmuls along the rows accurate.

    outliers [M, 16] or None      the columns named in `Scheme.channels`, as they were
    rest     [M, K']              the row with those zeroed, and padded with zeros to a multiple of 64
    rotated  = rest @ H           each run of 64 columns times the orthonormal Hadamard matrix
    scales   float32 [M]          max(abs(rotated)) over the largest code
    codes    int8 or e4m3 [M, K'] rotated / scales, to the nearest code

`H` is its own inverse, so for two matrices quantized alike

    x @ w.T ~ scales * (codes @ codes.T) + outliers @ outliers.T

The outliers are the few channels that are always large, and rotating spreads what peaks remain. A row that holds NaN or
infinity gets a scale that is not finite, so its results are not finite either.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div, next_power_of_2, with_dense_rows
from qtrain_kernels.sylvester import sylvester

ORDER = 64
OUTLIERS = 16
LARGEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}

# The most columns that one program holds in registers.
WIDEST_TILE = 16384
_SMALLEST_PEAK = 2.0**-100  # keeps the reciprocal of a zero row's scale finite


class Scheme(NamedTuple):
    """How to quantize. Both operands of a matmul need the same one."""

    dtype: torch.dtype
    channels: Tensor | None = None  # int32 [16], distinct
    is_outlier: Tensor | None = None  # uint8 [K]: the same, as a mask

    def with_outliers(self, channels: Tensor, width: int) -> Scheme:
        mask = torch.zeros(width, dtype=torch.uint8, device=channels.device).index_fill_(0, channels.long(), 1)
        return Scheme(self.dtype, channels.int(), mask)


class Rotated(NamedTuple):
    codes: Tensor
    scales: Tensor
    outliers: Tensor | None
    scheme: Scheme

    @classmethod
    def empty(cls, like: Tensor, width: int, scheme: Scheme, dtype: torch.dtype) -> Rotated:
        rows = len(like)
        codes = like.new_empty(rows, ceil_div(width, ORDER) * ORDER, dtype=scheme.dtype)
        outliers = None if scheme.channels is None else like.new_empty(rows, OUTLIERS, dtype=dtype)
        return cls(codes, like.new_empty(rows, dtype=torch.float32), outliers, scheme)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def pointers(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.scales, self.outliers, self.scheme.channels, self.scheme.is_outlier


@functools.cache
def hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Sylvester's matrix over 8. Its entries are exact in every dtype."""
    with torch.inference_mode(False):  # it outlives the call
        return sylvester(ORDER, device, dtype) / ORDER**0.5


def rotate_reference(x: Tensor) -> Tensor:
    padded = F.pad(x, (0, -x.shape[1] % ORDER)) if x.shape[1] % ORDER else x
    with torch.autocast(x.device.type, enabled=False):
        return (padded.float().reshape(-1, ORDER) @ hadamard(x.device, torch.float32)).view(padded.shape)


def quantize_reference(x: Tensor, scheme: Scheme) -> Rotated:
    outliers = None
    if scheme.channels is not None:
        outliers, x = x[:, scheme.channels], x.index_fill(1, scheme.channels.long(), 0)
    return round_rows(rotate_reference(x), scheme, outliers)


def round_rows(rotated: Tensor, scheme: Scheme, outliers: Tensor | None = None) -> Rotated:
    """Overwrites `rotated`."""
    scales = rotated.abs().amax(1).clamp(min=_SMALLEST_PEAK) / LARGEST_CODE[scheme.dtype]
    steps = rotated.div_(scales[:, None])
    return Rotated((steps.round_() if scheme.dtype == torch.int8 else steps).to(scheme.dtype), scales, outliers, scheme)


@jit
def run_columns(first: Index, RUNS: tl.constexpr) -> Block:
    """A stretch of a row's columns, as one run of 64 to a line: `tl.dot` then rotates them all."""
    return first + tl.arange(0, RUNS)[:, None] * 64 + tl.arange(0, 64)[None, :]


@jit
def rotate(runs: Block, hadamard_ptr: Pointer) -> Block:
    if hadamard_ptr is not None:
        runs = tl.dot(runs.to(hadamard_ptr.dtype.element_ty), tl.load(hadamard_ptr + run_columns(0, 64)))
    return runs.to(tl.float32)


@jit
def without_outliers(values: Block, is_outlier_ptr: Pointer, k: Block, K: Index) -> Block:
    if is_outlier_ptr is not None:
        values = tl.where(tl.load(is_outlier_ptr + k, mask=k < K, other=0) == 0, values, tl.zeros_like(values))
    return values


@jit
def peak_bits(rotated: Block) -> Block:
    """The largest magnitude's bits. As integers they keep their order, and NaN wins where a float max drops it."""
    return tl.max(rotated.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@jit
def scale_of(peak: Block, codes_ptr: Pointer) -> Block:
    floored = tl.maximum(peak, (127 - 100) << 23).to(tl.float32, bitcast=True)  # _SMALLEST_PEAK
    return floored / (127.0 if codes_ptr.dtype.element_ty == tl.int8 else 448.0)


@jit
def store_codes(codes_ptr: Pointer, rotated: Block, scale: Block, mask: Block) -> None:
    steps = rotated * (1 / scale)
    if codes_ptr.dtype.element_ty == tl.int8:
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, far faster than a conversion does.
        steps = (steps + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(codes_ptr, steps.to(codes_ptr.dtype.element_ty), mask=mask)


@jit
def _quantize_kernel(
    source_ptr: Pointer,
    source_stride: Index,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    outliers_ptr: Pointer,
    channels_ptr: Pointer,
    is_outlier_ptr: Pointer,
    hadamard_ptr: Pointer,
    K: Index,
    READ: tl.constexpr,
    RUNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    m, padded = tl.program_id(0).to(tl.int64), tl.cdiv(K, 64) * 64
    row_ptr = source_ptr + m * source_stride
    if outliers_ptr is not None:  # read now and stored last, so that the row's own loads need not wait
        outliers = READ(row_ptr, tl.load(channels_ptr + tl.arange(0, 16)), K)

    peak = 0
    for tile in tl.static_range(TILES):
        k = run_columns(tile * RUNS * 64, RUNS)
        rotated = rotate(without_outliers(READ(row_ptr, k, K), is_outlier_ptr, k, K), hadamard_ptr)
        peak = tl.maximum(peak, peak_bits(rotated))
    scale = scale_of(peak, codes_ptr)
    tl.store(scales_ptr + m, scale)
    store_codes(codes_ptr + m * padded + k, rotated, scale, k < padded)

    for tile in tl.static_range(TILES - 1):  # only the last tile is still in registers
        k = run_columns(tile * RUNS * 64, RUNS)
        rotated = rotate(without_outliers(READ(row_ptr, k, K), is_outlier_ptr, k, K), hadamard_ptr)
        store_codes(codes_ptr + m * padded + k, rotated, scale, k < padded)
    if outliers_ptr is not None:
        tl.store(outliers_ptr + m * 16 + tl.arange(0, 16), outliers)


@jit
def _read_row(row_ptr: Pointer, k: Block, K: Index) -> Block:
    return tl.load(row_ptr + k, mask=k < K, other=0.0)


def row_tiling(width: int) -> dict[str, Any]:
    runs = max(16, next_power_of_2(ceil_div(min(width, WIDEST_TILE), ORDER)))  # 16 is tl.dot's least
    return {"RUNS": runs, "num_warps": 4 if runs <= 64 else 8}


def quantize_rows(source: Tensor, read: Any, width: int, scheme: Scheme, rotates: bool = True) -> Rotated:
    """Quantize rows that are never stored: the `@jit` function `read(row_ptr, k, K)` makes columns `k` from a row of
    `source`, and zeros past `K`."""
    out, tiling = Rotated.empty(source, width, scheme, source.dtype), row_tiling(width)
    source, rotation = with_dense_rows(source), hadamard(source.device, source.dtype) if rotates else None
    arguments = (source.stride(0), *out.pointers(), rotation, width)
    tiles = ceil_div(width, tiling["RUNS"] * ORDER)
    launch(_quantize_kernel, (len(source),), source, *arguments, READ=read, TILES=tiles, **tiling)
    return out


@dispatch(quantize_reference)
def quantize(x: Tensor, scheme: Scheme, rotates: bool = True) -> Rotated:
    return quantize_rows(x, _read_row, x.shape[1], scheme, rotates)
