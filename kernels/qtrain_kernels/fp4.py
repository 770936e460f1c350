"""E2M1 values with a one-byte scale for each group of inputs: MXFP4 and NVFP4.

    words    int32 [ceil(K / 8), N]         the codes, packed along the inputs (see `bit_packing`)
    scales   uint8 [ceil(K / group), N]     MXFP4: powers of two, for groups of 32. NVFP4: E4M3, for groups of 16
    gains    float32 [N]                    NVFP4 only

    W[n, k] = VALUES[code[k, n]] * scale,   s = scales[k // group, n]
    scale   = 2 ** (s - 127),   or   e4m3(s) * gains[n]

All are contiguous, and no scale is NaN.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.bit_packing import unpack
from qtrain_kernels.decode import TileDecoder, decode_by
from qtrain_kernels.runtime import Block, Index, Pointer, jit, tl
from qtrain_kernels.tables import as_tensor
from qtrain_kernels.tiles import e4m3_over_256, expand, groups_of_tile, load_runs, spread

MX_GROUP, NV_GROUP = 32, 16
VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


class Fp4Codes(NamedTuple):
    words: Tensor
    scales: Tensor
    gains: Tensor | None

    @property
    def group_size(self) -> int:
        return MX_GROUP if self.gains is None else NV_GROUP


def group_scales(weight: Fp4Codes) -> Tensor:
    """float32 `[groups, N]`."""
    if weight.gains is None:
        return (weight.scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)  # the least is subnormal
    return weight.scales.view(torch.float8_e4m3fn).float() * weight.gains


def decode_reference(out: Tensor, weight: Fp4Codes) -> None:
    """Fill `out`, `[K, N]`, with the transposed weight."""
    codes = unpack(weight.words, 4, len(out))
    values = as_tensor(VALUES, out.device).index_select(0, codes.flatten()).view(codes.shape)
    out.copy_(values.mul_(group_scales(weight).repeat_interleave(weight.group_size, dim=0)[: len(out)]))


@jit
def _value(words: Block, INDEX: tl.constexpr, COUNT: tl.constexpr) -> Block:
    """As a float32's sign, lowest bits of exponent and first of mantissa, a code is worth 2 ** 126 times less."""
    bits = words[0] << (28 - 4 * INDEX) >> 6 & (-(2**31) | 7 << 22)  # the second shift leaves the sign at the top
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@jit
def _decode_tile(
    tensors: Pointer,
    first_k: Index,
    first_n: Index,
    K: Index,
    N: Index,
    OPTIONS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Block:
    GROUP_SIZE: tl.constexpr = OPTIONS[0]
    HAS_GAINS: tl.constexpr = OPTIONS[1]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    group = groups_of_tile(first_k, K, GROUP_SIZE, BLOCK_K, IS_NARROW=True)

    stored = tl.load(tensors[1] + group.to(tl.int64) * N + n, mask=n < N, other=0)
    if HAS_GAINS:
        scale = e4m3_over_256(stored) * (256 * tl.load(tensors[2] + n, mask=n < N, other=0.0))
    else:
        scale = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return expand(load_runs(tensors[0], first_k, n, K, N, 4, BLOCK_K), _value, 8) * spread(scale, BLOCK_K)


def tile_decoder(weight: Fp4Codes) -> TileDecoder:
    tensors = (weight.words, weight.scales, *(() if weight.gains is None else (weight.gains,)))
    options = (weight.group_size, weight.gains is not None)
    return TileDecoder(_decode_tile, tensors, options, block_k=32, block_n=128, num_warps=4)


decode = decode_by(decode_reference, tile_decoder)
