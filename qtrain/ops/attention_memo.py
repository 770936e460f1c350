"""Spares a recomputed layer its second attention, which over a long document is most of the layer's time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# On an H100 this spares 5% of a step. At 2,048 it spares under 2%, too little for doubling what a layer holds.
LEAST_SPAN = 8192


class AttentionMemo(TorchDispatchMode):
    """Notes what attention kernels return, and in the second pass returns that in their place.

    Autograd sees the same calls both times, so each kernel keeps its own backward pass. torch's selective checkpointing
    works likewise, but does not let its tensors be moved.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: deque[Tensor] = deque()  # each call's output and log-sum-exp
        self._extras: list[Sequence[Any]] = []  # the rest of what it returned, which is small
        self._extras_left: Iterator[Sequence[Any]] | None = None  # in a second pass, which may stop early or run again

    def run(self, attention: Callable[..., Tensor], q: Tensor, *others: Tensor | None) -> Tensor:
        needs_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, *others))
        # Only a call that can be differentiated computes the log-sum-exp.
        with torch.enable_grad():
            q = q if q.requires_grad else q.detach().requires_grad_()
            with self:
                out = attention(q, *others)
        return out if needs_grad else out.detach()

    def take_results(self) -> list[Tensor]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def start_second_pass(self, results: Sequence[Tensor]) -> None:
        self._results, self._extras_left = deque(results), iter(self._extras)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(word in func.name() for word in ("attention", "varlen_attn")):
            return func(*args, **kwargs or {})
        if self._extras_left is not None:
            return self._results.popleft().detach(), self._results.popleft().detach(), *next(self._extras_left)
        out, log_sum_exp, *extras = func(*args, **kwargs or {})
        self._results += out.detach(), log_sum_exp.detach()
        self._extras.append(extras)
        return out, log_sum_exp, *extras
