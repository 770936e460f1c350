"""The `Qidxs` tensors of QuIP#'s two layouts, for a matrix of N rows and K columns.

QuIP-for-all keeps each row's vectors in order:

    2 bits   int16 [N, K / 8]        the code
    3 bits   int32 [N, 3 * K / 32]   three bytes a vector: the residual's index, then the main code
    4 bits   int32 [N, K / 8]        the main code above the residual one

The official layout is int64 `[N, bits * K / 64]`. Its first K / 32 columns are the main codes, in tiles, and the rest
are the residual's: tiled too at 4 bits, plain bytes at 3. It also numbers the sign bits differently.
"""

import torch
from torch import Tensor

from qtrain_kernels.quip.codebook import SIGN_BITS

_OFFICIAL_SIGN_BITS = (0, 4, 1, 5, 2, 6, 3, 7)


def pack(main: Tensor, residual: Tensor | None) -> Tensor:
    """In QuIP-for-all's layout."""
    if residual is None:
        return main.contiguous()
    fields = [codes.contiguous().view(torch.uint8).view(*main.shape, -1) for codes in (residual, main)]
    return torch.cat(fields, dim=2).flatten(1).view(torch.int32)


def unpack(packed: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    """The main and residual codes, from QuIP-for-all's layout."""
    fields = packed.contiguous().view(torch.uint8).unflatten(1, (-1, bits))
    residual, main = (field.contiguous().flatten(1) for field in fields.split([bits - 2, 2], dim=2))
    return main.view(torch.int16), None if bits == 2 else residual if bits == 3 else residual.view(torch.int16)


def unpack_official(packed: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    main_words = packed.shape[1] * 2 // bits
    main, rest = packed[:, :main_words].contiguous(), packed[:, main_words:].contiguous()
    return _untile(main), None if bits == 2 else rest.view(torch.uint8) if bits == 3 else _untile(rest)


def pack_official(main: Tensor, residual: Tensor | None) -> Tensor:
    parts = [codes.contiguous() for codes in (main, residual) if codes is not None]
    return torch.cat([codes.view(torch.int64) if codes.dtype == torch.uint8 else _tile(codes) for codes in parts], 1)


def _tile(codes: Tensor) -> Tensor:
    """The inverse of `_untile`."""
    rows, slots = len(codes), torch.arange(4, device=codes.device)
    fours = codes.view(rows // 16, 8, 2, -1, 4, 2).permute(0, 3, 1, 4, 5, 2).reshape(-1, 4).int()
    low = _renumbered_low_bytes().argsort().to(codes.device)[fours & 0xFF]
    for shift, mask in [(12, 0x000F000F), (6, 0x03030303), (3, 0x11111111)]:
        low = (low | low << shift).bitwise_and_(mask)
    return ((fours >> 8 & 0xFF) << 8 * slots | low << 32 + slots).sum(1).view(rows, -1)


def _untile(words: Tensor) -> Tensor:
    """A word holds four codes: their high bytes, and then their low bytes' bits, interleaved."""
    high = words.view(torch.uint8).view(-1, 8)[:, :4]
    interleaved = words.view(torch.int32).view(-1, 2)[:, 1:] >> torch.arange(4, device=words.device, dtype=torch.int32)
    # Every fourth bit is drawn together: into pairs, then nibbles, then a byte.
    low = interleaved.bitwise_and_(0x11111111)
    for shift, mask in [(3, 0x03030303), (6, 0x000F000F), (12, 0xFF)]:
        low = (low | low >> shift).bitwise_and_(mask)
    codes = torch.stack([_renumbered_low_bytes().to(words.device)[low], high], dim=2).view(torch.int16)

    # A tile is 16 rows by 8 vectors, in 8 by 4 words of 2 vectors by 2 rows.
    rows = len(words)
    return codes.view(rows // 16, -1, 8, 4, 2, 2).permute(0, 2, 5, 1, 3, 4).reshape(rows, -1)


def _renumbered_low_bytes() -> Tensor:
    official = torch.arange(256)[:, None]
    parity = (official >> torch.arange(8)).sum(1, keepdim=True) % 2
    is_negative = (official ^ parity) >> torch.tensor(_OFFICIAL_SIGN_BITS) & 1
    return ((is_negative << torch.tensor(SIGN_BITS)).sum(1) ^ parity[:, 0]).to(torch.uint8)
