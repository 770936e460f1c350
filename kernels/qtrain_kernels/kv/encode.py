"""Writes, for each token and group of `x [B, H, T, D]`, the index of the nearest entry; the first, where several tie.

With a rotation, `x` holds keys after RoPE, which is undone first, in float32.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.kv.codes import Coded
from qtrain_kernels.kv.rotation import Rotation, cos_and_sin, rotate_reference
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_DISTANCES_AT_ONCE = 2**18  # about what a CPU's second cache holds
_BLOCK_TOKENS, _BLOCK_ENTRIES = 128, 32


def encode_reference(x: Tensor, out: Coded, rotation: Rotation | None = None) -> Tensor:
    batch, heads, length, groups = out.codes.shape
    entries = out.codebook.flatten(0, 1).float()
    pieces = rotate_reference(x, rotation, inverse=True).unflatten(3, (groups, -1)).permute(1, 3, 0, 2, 4)

    # |x - e|^2 is |e|^2 - 2 x.e, but for a constant. Some keys lie far from zero, where that would cancel.
    middle = entries.mean(1, keepdim=True)
    pieces, entries = F.pad(pieces.flatten(2, 3).flatten(0, 1) - middle, (0, 1), value=1), entries - middle
    terms = torch.cat([-2 * entries, entries.square().sum(2, keepdim=True)], dim=2).mT.contiguous()
    parts = pieces.split(max(1, _DISTANCES_AT_ONCE // entries.shape[:2].numel()), dim=1)
    with torch.autocast(x.device.type, enabled=False):
        codes = torch.cat([_argmin(part @ terms) for part in parts], dim=1)
    return out.codes.copy_(codes.view(heads, groups, batch, length).permute(2, 0, 3, 1))


def _argmin(distances: Tensor) -> Tensor:
    """On a CPU, NumPy's is six times as fast."""
    return torch.from_numpy(distances.detach().numpy().argmin(-1)) if distances.is_cpu else distances.argmin(-1)


@jit
def _encode_kv_kernel(
    x_ptr: Pointer,
    x_strides: Index,
    out: Pointer,
    rotation: Pointer,
    scale: Index,
    tokens: Index,
    length: Index,
    HALF: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    codebook_ptr, codes_ptr, row_stride, head_stride, token_stride, group_stride = out
    index = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    row, token, is_token = index // length, index % length, index < tokens
    head, group = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    x_ptr += row * x_strides[0] + head * x_strides[1] + token * x_strides[2]
    piece: Block = ()
    for offset in tl.static_range(C):
        channel = group * C + offset
        x = tl.load(x_ptr + channel * x_strides[3], mask=is_token, other=0.0).to(tl.float32)
        if rotation is not None:
            partner = tl.load(x_ptr + (channel + HALF) % (2 * HALF) * x_strides[3], mask=is_token, other=0.0)
            cos, sin = cos_and_sin(rotation, row, token, is_token, channel, HALF)
            x = (x * cos + partner.to(tl.float32) * tl.where(channel < HALF, sin, -sin)) / scale
        piece += (tl.where(tl.abs(x) < float("inf"), x, 0.0),)  # NaN could pick an entry past the last

    # A thread has one token, and all threads read the same entries.
    codebook_ptr += (head * 2 * HALF + group * C) * E
    least, codes = tl.full((BLOCK_TOKENS,), float("inf"), tl.float32), tl.zeros((BLOCK_TOKENS,), tl.int32)
    for first in tl.range(0, E, BLOCK_E, num_stages=1):
        entry = first + tl.arange(0, BLOCK_E)[:, None]
        distances = tl.zeros((BLOCK_E, BLOCK_TOKENS), tl.float32)
        for offset in tl.static_range(C):
            entries = tl.load(codebook_ptr + entry * C + offset, mask=entry < E, other=float("inf")).to(tl.float32)
            distances += (piece[offset][None, :] - entries) * (piece[offset][None, :] - entries)
        nearest, which = tl.min(distances, 0, return_indices=True)
        least, codes = tl.minimum(least, nearest), tl.where(nearest < least, first + which, codes)

    codes_ptr += row * row_stride + head * head_stride + token * token_stride + group * group_stride
    tl.store(codes_ptr, codes, mask=is_token)


@dispatch(encode_reference)
def encode(x: Tensor, out: Coded, rotation: Rotation | None = None) -> Tensor:
    (batch, heads, length, head_size), (_, groups, entries, channels) = x.shape, out.codebook.shape
    launch(
        _encode_kv_kernel,
        (ceil_div(batch * length, _BLOCK_TOKENS), heads, groups),
        x,
        x.stride(),
        out.arguments(),
        rotation and rotation.arguments(),
        rotation.scale if rotation else 1.0,
        batch * length,
        length,
        HALF=head_size // 2,
        E=entries,
        C=channels,
        BLOCK_TOKENS=_BLOCK_TOKENS,
        BLOCK_E=_BLOCK_ENTRIES,
    )
    return out.codes
