"""What the tile decoders share: reading fields that are packed along the inputs (see `bit_packing`), and giving each
input its group's value. `n` is a row of output indices, and every result has a column for each."""

from __future__ import annotations

from qtrain_kernels.runtime import Block, Index, Pointer, jit, tl


@jit
def fields_at(words_ptr: Pointer, index: Block, n: Block, N: Index, BITS: tl.constexpr) -> Block:
    """`index` is a column, and must not pass the last field."""
    shift = index * BITS % 32
    low_ptr = words_ptr + (index * BITS // 32).to(tl.int64) * N + n
    fields = tl.load(low_ptr, mask=n < N, other=0)
    if 32 % BITS == 0:
        fields = fields >> shift
    else:
        high = tl.load(low_ptr + N, mask=(n < N) & (shift + BITS > 32), other=0)
        low = fields.to(tl.uint32, bitcast=True) >> shift.to(tl.uint32)
        fields = low.to(tl.int32, bitcast=True) | (high << ((32 - shift) % 32))
    return fields & ((1 << BITS) - 1)


@jit
def load_codes(
    words_ptr: Pointer, first_k: Index, n: Block, K: Index, N: Index, BITS: tl.constexpr, BLOCK_K: tl.constexpr
) -> Block:
    if 32 % BITS == 0:
        # Each word is read once and spread over the rows that it holds.
        PER_WORD: tl.constexpr = 32 // BITS
        row = first_k // PER_WORD + tl.arange(0, BLOCK_K // PER_WORD)[:, None]
        words = tl.load(words_ptr + row.to(tl.int64) * N + n, mask=(row * PER_WORD < K) & (n < N), other=0)
        codes = words[:, None, :] >> (tl.arange(0, PER_WORD) * BITS)[None, :, None]
        codes = tl.reshape(codes, (BLOCK_K, n.shape[1])) & ((1 << BITS) - 1)
    else:
        codes = fields_at(words_ptr, tl.minimum(first_k + tl.arange(0, BLOCK_K)[:, None], K - 1), n, N, BITS)
    return codes


@jit
def minus(codes: Block, zero: Block) -> Block:
    """`codes - zero` in float32. The last bit of 2**23 is worth 1, which spares a conversion for each code."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2.0**23)


@jit
def groups_of_tile(first_k: Index, K: Index, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr) -> Block:
    """A column of the groups that a tile meets, each once if they divide it evenly, and else one for each input."""
    STEP: tl.constexpr = BLOCK_K if GROUP_SIZE % BLOCK_K == 0 else GROUP_SIZE if BLOCK_K % GROUP_SIZE == 0 else 1
    return tl.minimum(first_k + STEP * tl.arange(0, BLOCK_K // STEP)[:, None], K - 1) // GROUP_SIZE


@jit
def spread(values: Block, BLOCK_K: tl.constexpr) -> Block:
    """From a row for each of `groups_of_tile` to what broadcasts over the tile."""
    GROUPS: tl.constexpr = values.shape[0]
    if GROUPS > 1 and GROUPS < BLOCK_K:
        repeated = tl.broadcast_to(values[:, None, :], (GROUPS, BLOCK_K // GROUPS, values.shape[1]))
        values = tl.reshape(repeated, (BLOCK_K, values.shape[1]))
    return values


@jit
def look_up(table_ptr: Pointer, codes: Block) -> Block:
    return tl.load(table_ptr + codes)
