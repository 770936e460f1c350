"""RoPE from its frequencies, since a table of cosines would be larger than the codes that it turns.

Channel `i` pairs with channel `i + D/2`. The angle is `position * frequency` in float32, as transformers has it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.runtime import IS_INTERPRETED, Block, Index, Pointer, constant, jit, tl

_TURNS_PER_RADIAN = constant(1 / math.tau)
_TURN = constant(6.2831854820251465)  # the nearest float32
_REST_OF_TURN = constant(math.tau - 6.2831854820251465)
_ROUNDER = constant(1.5 * 2**23)  # float32 has no fractions here


class Rotation(NamedTuple):
    frequencies: Tensor  # float32 [D/2], contiguous
    positions: Tensor  # int32 [B, T], any strides
    scale: float = 1.0  # of cos and sin alike, as in YaRN

    def arguments(self) -> tuple[object, ...]:
        return self.frequencies, self.positions, *self.positions.stride()


def rotate_reference(x: Tensor, rotation: Rotation | None, inverse: bool = False) -> Tensor:
    """`x` is `[B, heads, T, D]`. The result is float32."""
    if rotation is None:
        return x.float()
    angles = rotation.positions[:, None, :, None].float() * rotation.frequencies
    cos, sin = angles.cos(), -angles.sin() if inverse else angles.sin()
    low, high = x.float().chunk(2, dim=-1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    return turned / rotation.scale if inverse else turned * rotation.scale


@jit
def cos_and_sin(rotation: Pointer, row: Index, token: Block, is_token: Block, pair: Block, HALF: tl.constexpr) -> Block:
    """Without the scale. `rotation` is `Rotation.arguments()`."""
    frequencies_ptr, positions_ptr, row_stride, token_stride = rotation
    positions = tl.load(positions_ptr + row * row_stride + token * token_stride, mask=is_token, other=0)
    angles = positions.to(tl.float32) * tl.load(frequencies_ptr + pair % HALF)

    # The hardware's sine is accurate only within one turn, and the library's is many times slower.
    turns = angles * _TURNS_PER_RADIAN + _ROUNDER - _ROUNDER
    angles = tl.fma(turns, -_REST_OF_TURN, tl.fma(turns, -_TURN, angles))
    if IS_INTERPRETED:
        cos, sin = tl.cos(angles), tl.sin(angles)
    else:
        cos, sin = tl.inline_asm_elementwise(
            "cos.approx.ftz.f32 $0, $2; sin.approx.ftz.f32 $1, $2;",
            "=r,=r,r",
            [angles],
            (tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    return cos, sin


@jit
def turned(low: Block, high: Block, cos: Block, sin: Block) -> Block:
    return low * cos - high * sin, high * cos + low * sin
