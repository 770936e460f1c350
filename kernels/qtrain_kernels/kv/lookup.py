"""Looks entries up straight into the registers from which tensor cores take their left operand.

An ordinary load sends every entry through shared memory, and attention then takes nearly twice as long. So a head's
codes are read as eight words, each for a run of D/8 channels. A thread holds whole words, and fetches their entries
with assembly that the compiler takes for an elementwise step (see `tiles`). Channels thus come in another order,
which `key_order` and `value_order` give.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from qtrain_kernels.kv.codes import Coded
from qtrain_kernels.runtime import IS_INTERPRETED, Block, Index, Pointer, constant, jit, tl, triton_version
from qtrain_kernels.tiles import joined

_RUNS = 8

# The neighbouring inputs that the compiler gives a thread. With another number the result is the same, but slow.
_THREAD_INPUTS = constant(4 if triton_version() < (3, 8) else 2)


def has_runs(coded: Coded) -> bool:
    codes, (_, groups, _, channels) = coded.codes, coded.codebook.shape
    if groups not in (8, 16, 32, 64) or channels not in (2, 4, 8) or groups * channels < 64 or codes.stride(3) != 1:
        return False
    is_aligned = coded.codebook.data_ptr() % (2 * channels) == 0
    return is_aligned and not any(step % 8 for step in (codes.data_ptr(), *codes.stride()[:3]))


def run_arguments(coded: Coded) -> tuple[object, ...]:
    codebook, (heads, groups, *_) = coded.codebook, coded.codebook.shape
    words = coded.codes.view(torch.int64 if groups == 64 else torch.int32)
    return (
        codebook,
        *_runs(codebook.data_ptr(), codebook.nbytes, heads, groups, coded.device),
        words,
        *words.stride()[:3],
    )


@functools.cache
@torch.inference_mode(False)  # they outlive the call
def _runs(address: int, size: int, heads: int, groups: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each run's tables begin, and its first bit in its word. Only what is loaded can move into registers."""
    starts = torch.arange(address, address + size, size // (heads * _RUNS), device=device)
    return starts, torch.arange(_RUNS, dtype=torch.int32, device=device) * groups % 32


@functools.cache
def assembly(groups: int, entries: int, channels: int) -> tuple[str, str]:
    """From a word and its tables' address to a run's values, and the constraints on those operands."""
    size, pairs = groups // _RUNS, channels // 2
    word, start = f"${size * channels}", f"${size * channels + 1}"
    vector, registers = f".v{pairs}" * (pairs > 1), ", ".join(f"pair{index}" for index in range(pairs))
    lines = [f".reg .b32 code, half0, half1, {registers}; .reg .b64 entry;"]
    lines.append(f"mov.b64 {{half0, half1}}, {word};" if size == 8 else f"mov.b32 half0, {word};")
    for index in range(size):
        lines += [
            f"prmt.b32 code, half{index // 4}, 0, 0x444{index % 4};",
            f"mad.wide.u32 entry, code, {2 * channels}, {start};",
            f"ld.global.nc{vector}.b32 {{{registers}}}, [entry + {2 * channels * entries * index}];",
        ]
        first = index * channels
        lines += [f"mov.b32 {{${first + 2 * pair}, ${first + 2 * pair + 1}}}, pair{pair};" for pair in range(pairs)]
    return f"{{ {' '.join(lines)} }}", "=h," * size * channels + ("l,l" if size == 8 else "r,l")


@jit
def _item(values: Block, INDEX: tl.constexpr, COUNT: tl.constexpr) -> Block:
    return values[INDEX]


@jit
def _look_up(
    runs: Pointer,
    row: Index,
    head: Index,
    token: Block,
    is_token: Block,
    run: Block,
    WIDTH: tl.constexpr,
    ASSEMBLY: tl.constexpr,
    RUN: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
) -> Block:
    """Float16 `[warps, tokens, channels]`, with `WIDTH` channels from each run in turn."""
    WARPS: tl.constexpr = token.shape[0]
    TOKENS: tl.constexpr = token.shape[1]
    RUNS: tl.constexpr = run.shape[2]
    codebook_ptr, starts_ptr, shifts_ptr, words_ptr, row_stride, head_stride, token_stride = runs
    words_ptr += row * row_stride + head * head_stride
    if RUN // C < 4:
        words = tl.load(words_ptr + (token * token_stride + run * (RUN // C) // 4), mask=is_token, other=0)
        words >>= tl.load(shifts_ptr + run)
    else:
        words = tl.load(words_ptr + (token * token_stride + run), mask=is_token, other=0)
    if IS_INTERPRETED:
        channel = tl.arange(0, RUN)
        codes = words.to(tl.int64)[:, :, :, None] >> channel // C * 8 & 255
        first = (head * 8 + run[:, :, :, None]) * RUN * E
        values = tl.load(codebook_ptr + first + (channel // C * E + codes) * C + channel % C)
    else:
        operands = [words, tl.load(starts_ptr + head * 8 + run)]
        each = tl.inline_asm_elementwise(ASSEMBLY[0], ASSEMBLY[1], operands, (tl.float16,) * RUN, is_pure=True, pack=1)
        values = joined(each, _item, 0, 1, RUN)
    pieces = tl.reshape(values, (WARPS, TOKENS, RUNS, RUN // WIDTH, WIDTH))
    return tl.reshape(tl.permute(pieces, (0, 1, 3, 2, 4)), (WARPS, TOKENS, RUNS * RUN))


@jit
def look_up_tiles(
    keys: Pointer,
    values: Pointer,
    row: Index,
    head: Index,
    token: Block,
    is_token: Block,
    ASSEMBLY: tl.constexpr,
    HALF: tl.constexpr,
    E: tl.constexpr,
    C: tl.constexpr,
) -> Block:
    """The keys' low and high halves, and the values, of `token [warps, tokens, 1]`."""
    half, whole = tl.arange(0, 4)[None, None, :], tl.arange(0, 8)[None, None, :]
    return (
        _look_up(keys, row, head, token, is_token, half, _THREAD_INPUTS, ASSEMBLY, HALF // 4, E, C),
        _look_up(keys, row, head, token, is_token, half + 4, _THREAD_INPUTS, ASSEMBLY, HALF // 4, E, C),
        _look_up(values, row, head, token, is_token, whole, 1, ASSEMBLY, HALF // 4, E, C),
    )


@jit
def key_order(HALF: tl.constexpr) -> Block:
    """The channel at each place of a half."""
    piece, within = tl.arange(0, HALF) // _THREAD_INPUTS, tl.arange(0, HALF) % _THREAD_INPUTS
    return piece % 4 * (HALF // 4) + piece // 4 * _THREAD_INPUTS + within


@jit
def value_order(HALF: tl.constexpr) -> Block:
    place = tl.arange(0, 2 * HALF)
    return place % 8 * (HALF // 4) + place // 8
