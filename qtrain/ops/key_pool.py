"""A rollout's keys and values. Each token's lie in a slot, and a table gives each row's, so rows share a prompt's.

The pool is laid out for a leg: so many steps of the same rows. Within one, no tensor moves, so a graph can serve it.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.ops.attention import attend
from qtrain.ops.documents import Documents
from qtrain_kernels.attention.pooled import pooled_attention


def places_of(is_real: Tensor, x: Tensor) -> Tensor:
    """Where each token of the prompts is among their whole documents. `x` shows whether their rows have become one."""
    is_kept = torch.ones_like(is_real) if len(x) == len(is_real) else is_real
    return (is_kept.flatten().cumsum(0) - 1).clamp(min=0).view_as(is_real)


@dataclass
class _Table:
    """Of the layers that have one window. Rows end in the same column, as prompts that are padded on the left do."""

    slots: Tensor  # int32 [rows, columns]
    firsts: Tensor  # int32 [rows]
    last: Tensor  # int32 []
    newest: Tensor  # the slots of that column
    kept: Tensor  # which slots of the pool before became its first
    spare: int  # how many follow those

    @classmethod
    def of(cls, slots: Tensor, firsts: Tensor, window: int | None, steps: int) -> Self:
        """With only the slots that those rows will read again."""
        rows, unread = len(slots), max(int(firsts.min()), slots.shape[1] - (window or slots.shape[1]))
        slots, firsts = slots[:, unread:], (firsts - unread).clamp(min=0).int()
        is_real = firsts[:, None] <= torch.arange(slots.shape[1], device=slots.device)
        kept, slots = slots.where(is_real, slots[:, -1:]).unique(return_inverse=True)
        new = len(kept) + torch.arange(rows * steps, device=slots.device).view(rows, steps)
        last = firsts.new_tensor(slots.shape[1] - 1)
        return cls(torch.cat([slots, new], 1).int(), firsts, last, new[:, 0] - 1, kept, new.numel())

    def moved(self, pool: Tensor) -> Tensor:
        return F.pad(pool[self.kept], (0, 0, 0, 0, 0, self.spare))


class _Layer(NamedTuple):
    window: int | None
    keys: Tensor  # [slots, key heads, D]
    values: Tensor


class KeyPool:
    """A pass's nth attention has the nth keys. The first pass is the prompts', and each later one a step's."""

    def __init__(self, is_real: Tensor, steps: int) -> None:
        """`is_real` is the prompts' mask, and `steps` the first leg's."""
        self._is_real, self._steps = is_real, steps
        self._tables: dict[int | None, _Table] = {}
        self._layers: list[_Layer] = []
        self._order: list[int] = []  # each attention's layer; in Gemma 4, some read an earlier one's keys and values
        self._inputs: list[tuple[Any, ...]] = []  # which tell them
        self._depth: int | None = None  # of the step's next attention

    def attention(self, documents: Documents) -> Callable[..., Tensor]:
        return partial(self._attend_to_prompts, documents) if self._depth is None else self._attend_to_pool

    def start_pass(self) -> None:
        """Of a step, which may have several: one that is captured, say, and one that runs."""
        self._depth = 0

    def start_step(self) -> None:
        for table in self._tables.values():
            table.last += 1
            table.newest += 1

    def start_leg(self, rows: Tensor, steps: int) -> None:
        """With those of its rows."""
        for window, table in self._tables.items():
            filled = table.slots[rows, : int(table.last) + 1]
            self._tables[window] = _Table.of(filled, table.firsts[rows], window, steps)
        for index, (window, *pools) in enumerate(self._layers):
            self._layers[index] = _Layer(window, *map(self._tables[window].moved, pools))

    def _attend_to_prompts(
        self, documents: Documents, q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any
    ) -> Tensor:
        if window not in self._tables:
            is_real = self._is_real.to(k.device)
            slots = places_of(is_real, k)
            slots = documents.prefixes.sources[slots] if documents.prefixes else slots
            self._tables[window] = _Table.of(slots, (~is_real).sum(1), window, self._steps)
        inputs = window, *((weakref.ref(x.untyped_storage()), x.storage_offset()) for x in (k, v))
        if inputs not in self._inputs:
            self._inputs.append(inputs)
            self._layers.append(_Layer(window, *(self._tables[window].moved(x.flatten(0, 1)) for x in (k, v))))
        self._order.append(self._inputs.index(inputs))
        return attend(q, k, v, documents, window=window, **options)

    def _attend_to_pool(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        assert self._depth is not None
        (_, keys, values), table = self._layers[self._order[self._depth]], self._tables[window]
        self._depth += 1
        keys.index_copy_(0, table.newest, k[:, 0])
        values.index_copy_(0, table.newest, v[:, 0])
        where, sinks = (table.slots, table.firsts, table.last), sinks if sinks is None else sinks.float().contiguous()
        with torch.autocast(q.device.type, enabled=False):
            return pooled_attention(q.contiguous(), keys, values, *where, window, sinks, scale, softcap)
