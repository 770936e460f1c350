"""Integer codes with a scale and a zero point for each group of inputs: GPTQ's weights.

    words    int32 [ceil(K * bits / 32), N]   the codes, packed along the inputs (see `bit_packing`)
    scales   float [G, N]
    zeros    uint8 [G, N]                     true zero points, with no "minus one"
    groups   int32 [K]                        each row's group; None where that is `k // group_size`
    order    int32 [K]                        each row's input; None where that is `k`

    W[n, order[k]] = scales[g, n] * (code[k, n] - zeros[g, n]),   g = groups[k]

Act-order scatters a group over the inputs. Its rows are held sorted by group, with an `order`, so that a tile shares
its scales. That leaves `groups` to weights whose groups differ in size, where each code must fetch a scale of its own.

All are contiguous, `groups` lies in `[0, G)` and `order` is a permutation: the format sees to that.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qtrain_kernels.bit_packing import unpack
from qtrain_kernels.decode import THROUGH_MEMORY, TileDecoder, aligned_if_alone, decode_by, tiling_for_groups
from qtrain_kernels.runtime import Block, Index, Pointer, jit, tl
from qtrain_kernels.tiles import UNIT, groups_of_tile, load_codes, real_field, spread


class GroupedCodes(NamedTuple):
    words: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor | None
    bits: int
    group_size: int
    order: Tensor | None = None


def decode_reference(out: Tensor, weight: GroupedCodes) -> None:
    """Fill `out`, `[K, N]`, with the transposed weight."""
    K = len(out)
    is_in_place = out.dtype == torch.float32 and weight.order is None
    values = out if is_in_place else torch.empty_like(out, dtype=torch.float32)
    values.copy_(unpack(weight.words, weight.bits, K))
    scales, zeros = weight.scales.float(), weight.zeros.float()
    if weight.groups is None and K % weight.group_size == 0:
        # Broadcasting spares two weight-sized gathers, which is most of the time on a CPU.
        values.unflatten(0, (-1, weight.group_size)).sub_(zeros[:, None]).mul_(scales[:, None])
    else:
        groups = torch.arange(K, device=out.device) // weight.group_size if weight.groups is None else weight.groups
        values.sub_(zeros[groups]).mul_(scales[groups])
    if weight.order is None:
        out.copy_(values)
    else:
        out[weight.order] = values.to(out.dtype)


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
    BITS: tl.constexpr = OPTIONS[0]
    GROUP_SIZE: tl.constexpr = OPTIONS[1]  # 0: read each row's group from tensors[3]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]

    if GROUP_SIZE == 0:
        k = first_k + tl.arange(0, BLOCK_K)[:, None]
        group = tl.load(tensors[3] + k, mask=k < K, other=0)
    else:
        group = groups_of_tile(first_k, K, GROUP_SIZE, BLOCK_K, IS_NARROW=True)
    offset = group.to(tl.int64) * N + n
    scale = tl.load(tensors[1] + offset, mask=n < N, other=0.0).to(tl.float32)
    zero = real_field(tl.load(tensors[2] + offset, mask=n < N, other=0).to(tl.int32), 0, 8)
    codes = load_codes(tensors[0], first_k, n, K, N, BITS, BLOCK_K)
    return (codes - spread(zero, BLOCK_K)) * spread(scale * (1 / UNIT), BLOCK_K)


def tile_decoder(weight: GroupedCodes) -> TileDecoder:
    tensors: tuple[Tensor, ...] = (weight.words, weight.scales, weight.zeros)
    group_size = aligned_if_alone(weight.group_size, len(weight.scales))
    options, few_rows = (weight.bits, group_size), tiling_for_groups(group_size)
    if weight.groups is not None:
        tensors, options, few_rows = (*tensors, weight.groups), (weight.bits, 0), THROUGH_MEMORY
    # Of 18 shapes tried on an H100, this was within 1% of the best both with and without `groups`.
    return TileDecoder(
        _decode_tile, tensors, options, block_k=32, block_n=128, num_warps=4, few_rows=few_rows, order=weight.order
    )


decode = decode_by(decode_reference, tile_decoder)
