"""Where each document in a batch begins. Attention stays inside a document, and so do the loss's targets."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.ops.prefixes import Prefixes, is_original, with_copies
from qtrain_kernels.delta_rule import CHUNK, Chunks
from qtrain_kernels.sizes import ceil_div, next_power_of_2

_LEAST_COUNT, _LEAST_BOUND = 32, 2048  # an empty document or tile costs attention next to nothing
_STEPS_OF_COPIES = 4  # in a bucket's length, or in the power of two that holds them if that is more


@dataclass(frozen=True)
class Documents:
    """A row's first token starts a document, and so does any token whose position is not past the one before.

    Padding on the left is a document of its own, so no row of attention is ever fully masked. Padding on the right
    needs nothing: under a causal mask no real token sees it.
    """

    lengths: list[int] | None  # of every document, row after row; None if only the device knows them
    max_seqlen: int  # or any bound on it
    starts: Tensor | None = None  # bool [B, S]; None if every row is one document
    cu_seqlens: Tensor | None = None  # int32 [documents + 1], into the flattened batch; likewise
    prefixes: Prefixes | None = None  # if the row holds what they share only once; all else here is of them whole
    _tables: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)  # for every layer

    @classmethod
    def bounded(cls, batch: int, length: int, cu_seqlens: Tensor | None) -> Self:
        """Of at most `length` tokens. A graph's cu_seqlens change between replays, and may end in empty documents."""
        return cls([length] * batch if cu_seqlens is None else None, length, None, cu_seqlens)

    def tensors(self) -> list[Tensor]:
        """Those that change between a graph's replays."""
        return [] if self.cu_seqlens is None else [self.cu_seqlens, *(self.prefixes or ())]

    def with_tensors(self, batch: int, tensors: Sequence[Tensor]) -> Self:
        if not tensors:
            return self.bounded(batch, self.max_seqlen, None)
        return type(self)(None, self.max_seqlen, None, tensors[0], Prefixes(*tensors[1:]) if tensors[1:] else None)

    def whole(self, x: Tensor) -> Tensor:
        """From `[B, S, ...]`, in which they may share tokens, to the same with each document whole."""
        return with_copies(x.squeeze(0), self.prefixes.sources)[None] if self.prefixes else x

    def own(self, x: Tensor) -> Tensor:
        """The other way."""
        return x.index_select(1, self.prefixes.places.to(x.device)) if self.prefixes else x

    def sizes(self) -> list[int]:
        if self.lengths is not None:
            return self.lengths
        assert self.cu_seqlens is not None
        return [size for size in self.cu_seqlens.diff().tolist() if size]

    def positions(self, x: Tensor) -> Tensor | None:
        """int32 `[B, S]`: each token's place in its document, for x `[B, S, ...]`. None if every row is a document."""
        if self.cu_seqlens is None:
            return None
        if (key := ("positions", x.device)) not in self._tables:
            _, places = _locate(self.cu_seqlens.to(x.device), x.shape[0] * x.shape[1])
            self._tables[key] = places.view(x.shape[:2])
        return self._tables[key]

    def first_keys(self, x: Tensor, window: int | None) -> Tensor:
        """int32 `[B, S]`: for each token, the place in its row of the first token that it sees."""
        if (key := ("first keys", x.device, x.shape[:2], window)) not in self._tables:
            places = torch.arange(x.shape[1], dtype=torch.int32, device=x.device).expand(x.shape[:2])
            seen = places if (positions := self.positions(x)) is None else positions  # before it, in its document
            self._tables[key] = (places - seen.clamp(max=(window or x.shape[1]) - 1)).contiguous()
        return self._tables[key]

    def chunks(self, x: Tensor) -> Chunks:
        """For x `[B, S, ...]`. Where only the device knows the lengths, as many as any lengths could need."""
        if (key := ("chunks", x.device)) not in self._tables:
            batch, length = x.shape[:2]
            if self.cu_seqlens is None:
                cu_seqlens = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=x.device)
            else:
                cu_seqlens = self.cu_seqlens.to(x.device)
            if self.lengths is None:
                count = batch * length // CHUNK + len(cu_seqlens) - 1
            else:
                count = sum(ceil_div(size, CHUNK) for size in self.lengths)
            offsets = F.pad(((cu_seqlens.diff() + CHUNK - 1) // CHUNK).cumsum(0, dtype=torch.int32), (1, 0))
            self._tables[key] = Chunks(cu_seqlens, offsets, torch.stack(_locate(offsets, count), dim=1))
        return self._tables[key]

    @classmethod
    def find(cls, batch: int, length: int, position_ids: Tensor | None, attention_mask: Tensor | None) -> Self | None:
        """None if the mask is more than padding at the ends of rows, which documents cannot express."""
        if attention_mask is not None and attention_mask.shape != (batch, length):
            return None
        whole_rows = cls([length] * batch, length)
        if (given := position_ids if attention_mask is None else attention_mask) is None or length == 1:
            return whole_rows

        starts = torch.zeros(batch, length, dtype=torch.bool)
        if position_ids is not None:
            starts[:, 1:] = position_ids.cpu().diff() <= 0
        if attention_mask is not None:
            real = attention_mask.cpu() != 0
            padding_ends = real[:, 1:] & ~real[:, :-1]
            if (padding_ends.sum(1) + real[:, 0] > 1).any():
                return None
            starts[:, 1:] = (starts[:, 1:] & real[:, 1:]) | padding_ends
        if not starts.any():
            return whole_rows
        return cls._starting_at(starts, given.device)

    def sizes_among(self, tokens: Tensor) -> list[int]:
        """Of those that have any of these, which are indices into the flattened batch, in order and on the CPU."""
        counts = torch.searchsorted(tokens, torch.tensor([0, *itertools.accumulate(self.sizes())])).diff()
        return [count for count in counts.tolist() if count]

    @classmethod
    def in_a_row(cls, sizes: list[int], originals: Tensor | None, device: torch.device) -> Self:
        """With `originals`, it holds only those."""
        if len(sizes) == 1:
            return cls.bounded(1, sizes[0], None)
        bounds = [0, *itertools.accumulate(sizes)]
        prefixes = None if originals is None else Prefixes.of(originals, bounds, device)
        return cls(sizes, max(sizes), None, torch.tensor(bounds, dtype=torch.int32, device=device), prefixes)

    @classmethod
    def in_a_bucket(cls, sizes: list[int], originals: Tensor | None, length: int, device: torch.device) -> Self:
        """In a row of that length, which one more fills. Few bounds and counts occur, so that a graph serves many."""
        copies = 0 if originals is None else int((~is_original(originals)).sum())
        step = ceil_div(max(length, next_power_of_2(copies)), _STEPS_OF_COPIES)
        total, spare = length + copies, -copies % step  # more copies, in documents that have nothing else
        filled = [*sizes, total - sum(sizes)]
        bound = min(total + spare, max(_LEAST_BOUND, next_power_of_2(max(filled))))
        filled += [min(bound, spare - start) for start in range(0, spare, bound)]
        filled += [0] * (max(_LEAST_COUNT, next_power_of_2(len(filled))) - len(filled))
        if originals is not None:
            originals = torch.cat([originals, torch.arange(len(originals), total), originals[:1].expand(spare)])
        return replace(cls.in_a_row(filled, originals, device), lengths=None, max_seqlen=bound)

    @classmethod
    def _starting_at(cls, starts: Tensor, device: torch.device) -> Self:
        starts[:, 0] = True
        cu_seqlens = [*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()]
        lengths = [end - start for start, end in itertools.pairwise(cu_seqlens)]
        return cls(lengths, max(lengths), starts.to(device), torch.tensor(cu_seqlens, dtype=torch.int32, device=device))


def _locate(bounds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` items, its span among `bounds` and its place there. The last span takes any past its end."""
    items = torch.arange(count, dtype=torch.int32, device=bounds.device)
    spans = torch.searchsorted(bounds[1:-1], items, right=True, out_int32=True)
    return spans, items - bounds[spans]
