"""A head's D channels fall into g groups of c neighbours. A token has one byte for each group, which names an entry.

    codes      uint8 [B, H, T, g]     any strides; attention is fastest where a token's bytes are neighbours
    codebook   float16 [H, g, E, c]   contiguous, with E at most 256, and c a power of two that divides D/2

Keys are coded before RoPE, which would smear each group's pieces around a circle.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.runtime import Block, Index, Pointer, jit, tl
from qtrain_kernels.sizes import next_power_of_2


class Coded(NamedTuple):
    codes: Tensor
    codebook: Tensor

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of what it decodes to."""
        batch, heads, length, groups = self.codes.shape
        return batch, heads, length, groups * self.codebook.shape[3]

    def arguments(self) -> tuple[object, ...]:
        return self.codebook, self.codes, *self.codes.stride()

    def constants(self) -> dict[str, int]:
        heads, groups, entries, channels = self.codebook.shape
        half = groups * channels // 2
        return {"HEADS": heads, "HALF": half, "E": entries, "C": channels, "BLOCK_HALF": max(16, next_power_of_2(half))}


@jit
def gather_half(
    coded: Pointer,
    row: Index,
    head: Index,
    token: Block,
    is_token: Block,
    SIDE: tl.constexpr,
    HALF: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> Block:
    """The low (0) or high (1) half of a column of tokens, as float16 `[tokens, BLOCK_HALF]` with zeros past `HALF`."""
    codebook_ptr, codes_ptr, row_stride, head_stride, token_stride, group_stride = coded
    own = tl.arange(0, BLOCK_HALF // C)[None, :]
    group, is_group = own + SIDE * (HALF // C), own < HALF // C
    codes_ptr += row * row_stride + head * head_stride + group.to(tl.int64) * group_stride
    codes = tl.load(codes_ptr + token.to(tl.int64) * token_stride, mask=is_token & is_group, other=0)

    first = (group * E + codes.to(tl.int32)) * C
    entries_ptr = codebook_ptr + head * (2 * HALF * E) + (first[:, :, None] + tl.arange(0, C))
    return tl.reshape(tl.load(entries_ptr, mask=is_group[:, :, None], other=0.0), (token.shape[0], BLOCK_HALF))
