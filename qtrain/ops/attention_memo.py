"""Spares a recomputed layer its second attention, which over a long document is most of the layer's time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# On an H100 this spares 5% of a step. At 2,048 it spares under 2%, too little for doubling what a layer holds.
LEAST_SPAN = 8192


class AttentionMemo(TorchDispatchMode):
    """Notes what PyTorch's attention kernels return, and in the second pass returns that in their place.

    Autograd sees the same calls both times, so each kernel keeps its own backward pass. torch's selective checkpointing
    works likewise, but does not let its tensors be moved.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: deque[Tensor] = deque()  # each call's output and log-sum-exp
        self._extras: deque[Sequence[Any]] = deque()  # the rest of what it returned, which is small
        self._is_second_pass = False

    def run(self, attention: Callable[..., Tensor], *qkv: Tensor) -> Tensor:
        # Only a call that can be differentiated computes the log-sum-exp.
        with torch.enable_grad():
            qkv = tuple(x if x.requires_grad else x.detach().requires_grad_() for x in qkv)
            with self:
                return attention(*qkv)

    def take_results(self) -> list[Tensor]:
        return [self._results.popleft() for _ in range(len(self._results))]

    def start_second_pass(self, results: Sequence[Tensor]) -> None:
        self._results, self._is_second_pass = deque(results), True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(word in func.name() for word in ("attention", "varlen_attn")):
            return func(*args, **kwargs or {})
        if self._is_second_pass:
            self._extras.rotate(-1)  # a retained graph may run backward again
            return self._results.popleft().detach(), self._results.popleft().detach(), *self._extras[-1]
        out, log_sum_exp, *extras = func(*args, **kwargs or {})
        self._results += out.detach(), log_sum_exp.detach()
        self._extras.append(extras)
        return out, log_sum_exp, *extras
