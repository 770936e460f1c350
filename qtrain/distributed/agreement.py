"""Makes every rank stop with the same message. One that stopped alone would leave the others waiting for it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from qtrain.errors import QtrainError, allocating

Value = TypeVar("Value")


def from_every_rank(value: Value, group: Any = None) -> list[Value]:
    """Every rank of the group must call this."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def over_ranks(values: torch.Tensor, operation: Any = dist.ReduceOp.SUM, group: Any = None) -> Any:
    """Reduces them in place, and returns them as Python's numbers. Every rank must call this."""
    if dist.is_initialized():
        dist.all_reduce(values, operation, group)
    return values.tolist()


def largest_of(values: list[float], device: torch.device, group: Any = None) -> list[float]:
    """Each value's largest on any rank. It is one small message, cheap enough for every step."""
    if not dist.is_initialized():
        return values
    return over_ranks(torch.tensor(values, dtype=torch.float32, device=device), dist.ReduceOp.MAX, group)


def require_same(facts: dict[str, Any], group: Any = None, advice: str = "", near: torch.Tensor | None = None) -> None:
    """NCCL sends from the GPU that holds `near`, or else the current one, which a user's script may not have set."""
    with torch.cuda.device(near.device) if near is not None and near.is_cuda else nullcontext():
        first, *others = from_every_rank(facts, group)
    for rank, other in enumerate(others, start=1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise QtrainError(f"{name} is {first.get(name)} on rank 0 but {other.get(name)} on rank {rank}{advice}")


@contextmanager
def failing_together() -> Iterator[None]:
    """A fault that any rank meets inside is raised on all. What is inside must call no collective."""
    fault = None
    try:
        with allocating():
            yield
    except (QtrainError, OSError) as error:
        fault = error
    messages = from_every_rank(None if fault is None else str(fault))
    if fault:
        raise fault
    for rank, message in enumerate(messages):
        if message is not None:
            raise QtrainError(f"rank {rank}: {message}")


class Alarm:
    """Takes a number from any rank to the first. It uses no collective, so a thread can while the ranks are busy."""

    def __init__(self) -> None:
        """Every rank must call this."""
        self._key = from_every_rank(f"qtrain/alarm/{uuid.uuid4()}")[0]  # a store outlives restarted ranks
        self._store = dist.distributed_c10d._get_default_store() if dist.is_initialized() else None
        self._listens = dist.is_initialized() and dist.get_rank() == 0

    def sound(self, number: int) -> None:
        store, self._store = self._store, None
        if store and not self._listens:
            with suppress(dist.DistError):  # the store ends with the launcher that hosts it
                store.set(self._key, str(number))

    def heard(self) -> int:
        """0 until another rank has sounded it."""
        try:
            if self._store and self._listens and self._store.check([self._key]):
                return int(self._store.get(self._key))
        except dist.DistError:
            self._store = None
        return 0
