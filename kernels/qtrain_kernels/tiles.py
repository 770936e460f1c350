"""What the tile decoders share: reading codes that are packed along the inputs (see `bit_packing`), and giving each
input its group's value. `n` is a row of output indices, and every result has a column for each.

The few-row matmul is fast only if the compiler decodes in the tensor cores' own registers. It does where every value
comes from a load or a constant, through elementwise steps and views: an `arange` or a scalar may only form addresses.
"""

from __future__ import annotations

from qtrain_kernels.runtime import Block, Index, Pointer, constant, jit, tl

UNIT = constant(2.0**-23)


@jit
def joined(source: Block, READ: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> Block:
    """From 0 in steps of 1, `READ(source, i, COUNT)` for every i, along new last axes of two."""
    if STEP == COUNT:
        values = READ(source, FIRST, COUNT)
    else:
        even = joined(source, READ, FIRST, 2 * STEP, COUNT)
        values = tl.join(even, joined(source, READ, FIRST + STEP, 2 * STEP, COUNT))
    return values


@jit
def expand(source: Block, READ: tl.constexpr, COUNT: tl.constexpr) -> Block:
    """Turn each row of `source`, one tensor or several, into `COUNT`: the i-th is `READ(source, i, COUNT)`."""
    values = joined(source, READ, 0, 1, COUNT)
    ROWS: tl.constexpr = values.shape[0]
    OUTPUTS: tl.constexpr = values.shape[1]
    return tl.reshape(tl.permute(tl.reshape(values, (ROWS, OUTPUTS, COUNT)), (0, 2, 1)), (ROWS * COUNT, OUTPUTS))


@jit
def real_field(word: Block, FIRST: tl.constexpr, BITS: tl.constexpr, HALVINGS: tl.constexpr = 0) -> Block:
    """Times `UNIT`. Masked where it lies, a field is a subnormal float32, which spares a shift and a conversion."""
    SHIFT: tl.constexpr = FIRST if FIRST + BITS <= 23 else FIRST - 9  # into the mantissa
    subnormal = (word >> (FIRST - SHIFT) & ((1 << BITS) - 1) << SHIFT).to(tl.float32, bitcast=True)
    return subnormal * 2.0 ** (126 - SHIFT - HALVINGS)


@jit
def e4m3_over_256(codes: Block) -> Block:
    """Ampere has no FP8 type. In a float16, a byte's bits are worth 256 times less, subnormals included."""
    widened = codes.to(tl.int8, bitcast=True).to(tl.int16)  # signed, so that the sign is copied upwards
    return (widened << 7 & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def _real_code(source: Block, INDEX: tl.constexpr, COUNT: tl.constexpr) -> Block:
    words = source[0]
    BITS: tl.constexpr = 32 * len(words) // COUNT
    FIRST: tl.constexpr = INDEX * BITS % 32
    word = words[INDEX * BITS // 32].to(tl.uint32, bitcast=True)
    if FIRST + BITS > 32:
        code = real_field(word >> FIRST | words[INDEX * BITS // 32 + 1] << (32 - FIRST), 0, BITS, source[1])
    else:
        code = real_field(word, FIRST, BITS, source[1])
    return code


@jit
def load_runs(
    words_ptr: Pointer, first_k: Index, n: Block, K: Index, N: Index, BITS: tl.constexpr, BLOCK_K: tl.constexpr
) -> Block:
    """A run is the fewest words that end with a code. Return a tensor for each of a run's words."""
    WORDS: tl.constexpr = 1 if 32 % BITS == 0 else BITS
    CODES: tl.constexpr = 32 * WORDS // BITS
    first_row = (first_k // CODES + tl.arange(0, BLOCK_K // CODES)[:, None]) * WORDS
    words: Block = ()
    for index in tl.static_range(WORDS):
        row = first_row + index
        words += (tl.load(words_ptr + row.to(tl.int64) * N + n, mask=(row * 32 < K * BITS) & (n < N), other=0),)
    return words


@jit
def load_codes(
    words_ptr: Pointer,
    first_k: Index,
    n: Block,
    K: Index,
    N: Index,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HALVINGS: tl.constexpr = 0,
) -> Block:
    """The tile's codes times `UNIT`, in float32. Halving them here costs nothing, and doubling would overflow."""
    words = load_runs(words_ptr, first_k, n, K, N, BITS, BLOCK_K)
    return expand((words, HALVINGS), _real_code, 32 * len(words) // BITS)


@jit
def groups_of_tile(
    first_k: Index, K: Index, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, IS_NARROW: tl.constexpr = False
) -> Block:
    """A column of the groups that a tile meets: at even steps where they fit it, and else one for each input.

    A loop fetches ahead only what gives each thread four bytes, so for narrower values the groups repeat to fill eight
    rows. Tiles of 32 inputs are in no such loop, and those of 128 within one group are faster without.
    """
    REPEATS: tl.constexpr = IS_NARROW and (BLOCK_K == 64 or (BLOCK_K > 64 and GROUP_SIZE < BLOCK_K))
    FITS: tl.constexpr = GROUP_SIZE % BLOCK_K == 0 or BLOCK_K % GROUP_SIZE == 0
    STEP: tl.constexpr = min(GROUP_SIZE, BLOCK_K // 8 if REPEATS else BLOCK_K) if FITS else 1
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
def in_thread_order(rows: Block, RUN: tl.constexpr) -> Block:
    """Tensor cores give each of four threads two inputs in every eight. The sum's order is free, so both operands are
    shuffled to give a thread `RUN` neighbours, whose codes share words and whose scale is the same.

    0 leaves them, for cards with tensor memory: Triton fails to shuffle an operand in shared memory.
    """
    ROWS: tl.constexpr = rows.shape[0]
    INPUTS: tl.constexpr = rows.shape[1]
    if RUN > 0:
        runs = tl.reshape(rows, (ROWS, INPUTS // (4 * RUN), 4, RUN // 2, 2))
        rows = tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), (ROWS, INPUTS))
    return rows
