"""What one layer has cached: every token's codes and position, and exact copies of the first and the latest."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from qtrain.kv.geometry import rotation_at
from qtrain_kernels.kv.attention import Exact
from qtrain_kernels.kv.codes import Coded
from qtrain_kernels.kv.encode import encode
from qtrain_kernels.kv.rotation import Rotation
from qtrain_kernels.sizes import ceil_div

_PAGE = 256  # tokens
_SPARE_SHARE = 32  # doubling would give up half the saving, and copying this seldom costs nothing beside attention


class Tokens:
    """A token is coded as it arrives, into room that is already there, so leaving the window takes no work."""

    def __init__(self, codebooks: Sequence[Tensor], rotary: nn.Module, like: Tensor, capacity: int) -> None:
        """`codebooks` are the keys' and the values'. `like` gives the rows, dtype and device."""
        self._codebooks, self._rotary, self._capacity = codebooks, rotary, capacity
        batch, (heads, groups, _, channels) = len(like), codebooks[0].shape
        self._codes = [like.new_empty(batch, heads, 0, groups, dtype=torch.uint8) for _ in range(2)]
        self._positions = like.new_empty(batch, 0, dtype=torch.int32)
        keys, values = (like.new_zeros(batch, heads, 1, groups * channels) for _ in range(2))
        self.exact = Exact(keys, values, like.new_zeros(batch, dtype=torch.int32))
        self.length, self._awaits_first = 0, True

    @property
    def recent(self) -> int:
        return self.exact.keys.shape[2] - 1

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._codes, self._positions, *self.exact))

    def coded(self, start: int = 0) -> tuple[Coded, Coded, Rotation]:
        """Views of the keys and values from `start` on, and the keys' rotation."""
        keys, values = map(Coded, (codes[:, :, start : self.length] for codes in self._codes), self._codebooks)
        return keys, values, rotation_at(self._rotary, self._positions[:, start : self.length])

    @torch.inference_mode()  # only there can buffers that were made there be written
    def append(self, keys: Tensor, values: Tensor, positions: Tensor, mask: Tensor | None, recent: int) -> None:
        """Keys come after RoPE. Of the exact copies, the new ones included, the last `recent` are kept."""
        start, count = self.length, keys.shape[2]
        self._make_room(start + count)
        self.length += count
        self._positions[:, start : self.length] = positions
        key_codes, value_codes, rotation = self.coded(start)
        encode(keys, key_codes, rotation)
        encode(values, value_codes)
        if self._awaits_first:
            self._take_first(keys, values, mask, start)

        keys, values = (
            torch.cat([held[:, :, :1], _last(held[:, :, 1:], recent - count), _last(added, recent).to(held)], dim=2)
            for held, added in zip(self.exact, (keys, values), strict=False)
        )
        self.exact = Exact(keys.contiguous(), values.contiguous(), self.exact.first)

    def keep_recent(self, count: int) -> None:
        keys, values = (torch.cat([held[:, :, :1], _last(held[:, :, 1:], count)], dim=2) for held in self.exact[:2])
        self.exact = Exact(keys.contiguous(), values.contiguous(), self.exact.first)

    def drop_last(self, count: int) -> None:
        self.length = max(0, self.length - count)
        keys, values = (held[:, :, : 1 + max(0, self.recent - count)].contiguous() for held in self.exact[:2])
        self.exact, self._awaits_first = Exact(keys, values, self.exact.first.clamp(max=self.length)), True

    def change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        self._codes, self._positions = list(map(change, self._codes)), change(self._positions)
        self.exact = Exact(*(change(tensor).contiguous() for tensor in self.exact))

    def _make_room(self, length: int) -> None:
        if length <= self._positions.shape[1]:
            return
        room = self._capacity if length <= self._capacity else length + length // _SPARE_SHARE
        more = ceil_div(room, _PAGE) * _PAGE - self._positions.shape[1]
        self._codes = [nn.functional.pad(codes, (0, 0, 0, more)) for codes in self._codes]
        self._positions = nn.functional.pad(self._positions, (0, more))

    def _take_first(self, keys: Tensor, values: Tensor, mask: Tensor | None, start: int) -> None:
        """Padding is what may not see itself. A row can be all padding so far, if its prompt comes in chunks."""
        first, rows = self.exact.first, torch.arange(len(keys), device=keys.device)
        is_awaited = first == start
        if mask is not None:
            padding = (~mask[:, 0].diagonal(start, 1, 2)).cumprod(1).sum(1)
            first += is_awaited * padding
        index = (first - start).clamp(0, keys.shape[2] - 1)
        for held, added in zip(self.exact, (keys, values), strict=False):
            held[:, :, 0] = added[rows, :, index].where(is_awaited[:, None, None], held[:, :, 0])
        self._awaits_first = bool((first == self.length).any())


def _last(tokens: Tensor, count: int) -> Tensor:
    return tokens[:, :, max(0, tokens.shape[2] - count) :]
