"""Looks up 4-bit codes in a table of 16 numbers, which is compiled into the kernel.

Each thread of a warp holds one entry, and a code names the thread to read it from. Triton's own ways, a load or a
gather, send the whole tile through shared memory, and the few-row matmul then takes half as long again.
"""

from __future__ import annotations

import functools
import struct

import torch
from torch import Tensor

from qtrain_kernels.runtime import IS_INTERPRETED, Block, Index, Pointer, jit, tl
from qtrain_kernels.tiles import expand, load_runs

Table = tuple[float, ...]


@functools.cache
@torch.inference_mode(False)  # it outlives the call
def as_tensor(table: Table, device: torch.device) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=device)


@functools.cache
def as_assembly(table: Table) -> str:
    """The assembler sees that the choice of an entry is the same for every code, and makes it once."""
    entries = [f"0f{struct.pack('>f', value).hex()}" for value in table]
    choices = [f"setp.eq.u32 is_own, lane, {i}; selp.f32 own, {entry}, own, is_own;" for i, entry in enumerate(entries)]
    return f"""{{
        .reg .u32 lane; .reg .pred is_own; .reg .f32 own;
        mov.u32 lane, %laneid; and.b32 lane, lane, 15; mov.f32 own, 0f00000000;
        {" ".join(choices)}
        shfl.sync.idx.b32 $0, own, $1, 31, 0xffffffff;
    }}"""


@jit
def _nibble_and_above(words: Block, INDEX: tl.constexpr, COUNT: tl.constexpr) -> Block:
    return words[0] >> 4 * INDEX


@jit
def look_up_codes(
    table_ptr: Pointer,
    ASSEMBLY: tl.constexpr,
    words_ptr: Pointer,
    first_k: Index,
    n: Block,
    K: Index,
    N: Index,
    BLOCK_K: tl.constexpr,
) -> Block:
    """The float32 values of a tile's codes, given the table in both forms."""
    codes = expand(load_runs(words_ptr, first_k, n, K, N, 4, BLOCK_K), _nibble_and_above, 8)
    if IS_INTERPRETED:
        values = tl.load(table_ptr + (codes & 15))
    else:
        values = tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [codes], tl.float32, is_pure=True, pack=1)
    return values
