"""Looks up every code's entry, and with a rotation applies RoPE. The result is `[B, H, T, D]`, rounded once."""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.kv.codes import Coded, gather_half
from qtrain_kernels.kv.rotation import Rotation, cos_and_sin, rotate_reference, turned
from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK_TOKENS = 32  # the best of a sweep on an H100


def decode_reference(coded: Coded, dtype: torch.dtype, rotation: Rotation | None = None) -> Tensor:
    heads, groups, entries, _ = coded.codebook.shape
    first = torch.arange(heads * groups, device=coded.device).view(heads, 1, groups) * entries
    pieces = torch.embedding(coded.codebook.flatten(0, 2), first + coded.codes)
    return rotate_reference(pieces.flatten(3), rotation).to(dtype)


@jit
def _decode_kv_kernel(
    out_ptr: Pointer,
    coded: Pointer,
    rotation: Pointer,
    scale: Index,
    length: Index,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    # Heads come last, so that a processor's cache holds one head's codebook at a time.
    blocks, head = tl.cdiv(length, BLOCK_TOKENS), tl.program_id(1).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) // blocks
    token = tl.program_id(0) % blocks * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    low = gather_half(coded, row, head, token, token < length, 0, HALF, E, C, BLOCK_HALF).to(tl.float32)
    high = gather_half(coded, row, head, token, token < length, 1, HALF, E, C, BLOCK_HALF).to(tl.float32)
    if rotation is not None:
        cos, sin = cos_and_sin(rotation, row, token, token < length, pair, HALF)
        low, high = turned(low, high, cos * scale, sin * scale)

    out_ptr += ((row * HEADS + head) * length + token) * (2 * HALF) + pair
    tl.store(out_ptr, low, mask=(token < length) & (pair < HALF))
    tl.store(out_ptr + HALF, high, mask=(token < length) & (pair < HALF))


@dispatch(decode_reference)
def decode(coded: Coded, dtype: torch.dtype, rotation: Rotation | None = None) -> Tensor:
    batch, heads, length, _ = coded.shape
    out = coded.codes.new_empty(coded.shape, dtype=dtype)
    launch(
        _decode_kv_kernel,
        (batch * ceil_div(length, _BLOCK_TOKENS), heads),
        out,
        coded.arguments(),
        rotation and rotation.arguments(),
        rotation.scale if rotation else 1.0,
        length,
        **coded.constants(),
        BLOCK_TOKENS=_BLOCK_TOKENS,
    )
    return out
