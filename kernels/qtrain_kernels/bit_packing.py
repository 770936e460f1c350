"""Codes of 1 to 8 bits in int32 words, packed along the first axis.

Join a column's words into one bit string, bit 0 of word 0 first: code `i` is the unsigned number in bits
`i * bits` to `(i + 1) * bits - 1`. Where `bits` does not divide 32, some codes span two words. Spare bits at
the end are zero.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.sizes import ceil_div


def word_count(code_count: int, bits: int) -> int:
    return ceil_div(code_count * bits, 32)


def pack(codes: Tensor, bits: int) -> Tensor:
    """`[count, columns]` codes to `[word_count(count, bits), columns]` int32."""
    count, columns = codes.shape
    # 32 codes fill exactly `bits` words, so every run of 32 has the same layout.
    runs = F.pad(codes, (0, 0, 0, -count % 32)).reshape(-1, 32, columns)
    words = torch.zeros(len(runs), bits, columns, dtype=torch.int32, device=codes.device)
    for position in range(32):
        word, shift = divmod(position * bits, 32)
        code = runs[:, position].int()
        words[:, word] |= code << shift
        if shift + bits > 32:
            words[:, word + 1] |= code >> (32 - shift)
    return words.flatten(0, 1)[: word_count(count, bits)]


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack`, as `[count, columns]` int32."""
    mask = (1 << bits) - 1
    if 32 % bits == 0:
        shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
        return (words[:, None] >> shifts[:, None]).bitwise_and_(mask).flatten(0, 1)[:count]

    first_bit = torch.arange(count, device=words.device) * bits
    word, shift = first_bit // 32, (first_bit % 32)[:, None]
    next_word = (word + 1).clamp(max=len(words) - 1)
    pair = (words[word].long() & 0xFFFFFFFF) | (words[next_word].long() << 32)
    return ((pair >> shift) & mask).int()


def reorder(words: Tensor, bits: int, rows: Tensor) -> Tensor:
    """`pack` of the codes' `rows`, which are a permutation."""
    if 32 % bits:
        return torch.cat([pack(unpack(part, bits, len(rows))[rows], bits) for part in words.split(1024, 1)], 1)

    # One field of every word at a time, which is several times faster than unpacking them all.
    out, fields = torch.zeros_like(words), 32 // bits
    for field in range(fields):
        source = rows[field::fields, None].int()
        codes = words.index_select(0, source[:, 0] // fields).bitwise_right_shift_(source % fields * bits)
        out[: len(codes)] |= codes.bitwise_and_((1 << bits) - 1).bitwise_left_shift_(field * bits)
    return out
