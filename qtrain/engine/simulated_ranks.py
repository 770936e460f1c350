"""A sequence-parallel group within one process. Its ranks are threads, of which one runs at a time."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from qtrain.distributed.exchange import Axis, Exchange
from qtrain.distributed.sequence import SequenceGroup

Result = TypeVar("Result")


class _LeftWaiting(Exception):
    pass


def on_simulated_ranks(size: int, work: Callable[[SequenceGroup], Result]) -> list[Result]:
    """Each rank's result. Where one raises, that is raised here."""
    network = _Network(size)

    def as_rank(rank: int) -> Result:
        try:
            with network.turn:
                return work(_Group(network, rank))
        finally:
            network.leave(rank)

    with ThreadPoolExecutor(size) as threads:
        ranks = [threads.submit(contextvars.copy_context().run, as_rank, rank) for rank in range(size)]
    for rank in ranks:
        if (error := rank.exception()) and not isinstance(error, _LeftWaiting):
            raise error
    return [rank.result() for rank in ranks]


class _Network:
    def __init__(self, size: int) -> None:
        self.size, self.turn = size, threading.Lock()  # ranks share the process's scratch memory and generator
        self._queues = [[SimpleQueue[Tensor | None]() for _ in range(size)] for _ in range(size)]  # from, to

    def all_to_all(self, rank: int, pieces: Sequence[Tensor]) -> list[Tensor]:
        for queue, piece in zip(self._queues[rank], pieces, strict=True):
            queue.put(piece.clone())
        self.turn.release()
        received = [queues[rank].get() for queues in self._queues]
        self.turn.acquire()
        if len(sent := [piece for piece in received if piece is not None]) < self.size:
            raise _LeftWaiting("a rank waits for an exchange that another does not make")
        return sent

    def leave(self, rank: int) -> None:
        for queue in self._queues[rank]:
            queue.put(None)


class _Exchange(Exchange):
    def __init__(self, network: _Network, rank: int) -> None:
        super().__init__(None, "none")
        self._network, self._rank = network, rank

    def run(self, tensors: Sequence[Tensor], scatter: Axis, wires: Any) -> tuple[Tensor, ...]:
        network, (scattered, gathered) = self._network, (2, 1) if scatter == "heads" else (1, 2)
        pieces = (network.all_to_all(self._rank, x.chunk(network.size, scattered)) for x in tensors)
        return tuple(torch.cat(each, gathered) for each in pieces)


class _Group(SequenceGroup):
    def __init__(self, network: _Network, rank: int) -> None:
        self.size, self.rank = network.size, rank
        self.exchange = self._exact = _Exchange(network, rank)

    def require_same_batch(self, inputs: dict[str, Tensor | None]) -> None:
        pass
