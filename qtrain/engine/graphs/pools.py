"""The memory that a model's graphs hold, and whether other work has room beside it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from qtrain.engine.free_memory import room_on_gpu
from qtrain.engine.graphs.capture import Capturer
from qtrain.engine.trial import trained
from qtrain.fused.head import chunk_tokens, is_frozen_linear
from qtrain.fused.model_pass import Pass
from qtrain.layers.frozen import compute_dtype_of
from qtrain.model_parts import unwrapped

_MOST_NEED = 3 / 4  # of the room, for a pass whose need is only estimated
_MOST_WASTE = 1 / 8  # of the room
_BYTES_OF_A_LOGIT = 12  # in 16 bits and in 32, and their gradients


class Turn:
    """Which forward replays' activations are there. A pool passes it on, as it does offloading's buffers."""

    def __init__(self) -> None:
        self._series: object = None
        self.holders: dict[int, object] = {}  # by depth

    def take(self, series: object, depth: int) -> None:
        """A replay spares only those that came before it in its own series: it was recorded beside them."""
        spared = self.holders.items() if series is self._series else ()
        self._series, self.holders = series, {each: holder for each, holder in spared if each < depth}


class Pool:
    def __init__(self, device: torch.device, turn: Turn) -> None:
        self.capturer, self.turn = Capturer(device), turn
        self.scratch: Tensor | None = None  # bytes that lie idle between the last forward replay and its backward one
        self._buffers: dict[Any, Tensor] = {}

    @torch.inference_mode(False)
    def buffer(self, index: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """For one of a replay's inputs."""
        key, count = (index, dtype), math.prod(shape)
        if key not in self._buffers or len(self._buffers[key]) < count:
            self._buffers[key] = torch.empty(count, dtype=dtype, device=self.capturer.device)
        return self._buffers[key].data[:count].view(shape)  # with a version of its own


class Pools:
    """One for each grad mode, or a reference pass would overwrite the policy's activations."""

    def __init__(self) -> None:
        self.most_bytes = math.inf  # that the process may hold
        self._pools: dict[bool, Pool] = {}
        self._turns: defaultdict[bool, Turn] = defaultdict(Turn)
        self._most_tokens = self._trained_bytes = 0

    @property
    def bytes(self) -> int:
        return sum(pool.capturer.bytes for pool in self._pools.values())

    @property
    def scratch(self) -> Tensor | None:
        return self._pools[True].scratch if True in self._pools else None

    def take(self, run: Pass) -> Pool:
        """To record that pass in."""
        model, mode = run.state.model, torch.is_grad_enabled()
        self._most_tokens = max(self._most_tokens, math.prod(run.shape))
        self._trained_bytes = sum(weight.nbytes for weight in trained(model))
        if mode not in self._pools:
            self._pools[mode] = Pool(model.device, self._turns[mode])
        return self._pools[mode]

    def clear(self) -> None:
        self._pools, self._most_tokens = {}, 0

    def are_in_the_way(self, run: Pass) -> bool:
        """Of a pass that runs as Python. It is taken to need as much for each token, and generation as much in all."""
        if not self._pools:
            return False
        share = max(run.generates, math.prod(run.shape) / self._most_tokens)
        return self.bytes * share > _MOST_NEED * self.room(run)

    def are_outgrown(self, run: Pass) -> bool:
        """The blocks that shorter passes left are too small for a longer one, and would go to waste."""
        return 0 < self._most_tokens < math.prod(run.shape) and self.bytes > _MOST_WASTE * self.room(run)

    def room(self, run: Pass) -> float:
        """Beside the pools, and what the caller may need: logits, gradients and an optimizer's state."""
        logits = _logits_at_once(run) * (4 if run.fuses_loss else _BYTES_OF_A_LOGIT)
        return _unused_bytes(run.state.model.device, self.most_bytes) - self.bytes - logits - 3 * self._trained_bytes


def scratch_bytes(run: Pass) -> int:
    """That the head would borrow from the pool."""
    if not (run.fuses_loss and is_frozen_linear(run.state.parts.head)):
        return 0
    return _logits_at_once(run) * compute_dtype_of(run.state.model).itemsize


def _logits_at_once(run: Pass) -> int:
    tokens, vocabulary = math.prod(run.shape), unwrapped(run.state.parts.head).out_features
    return vocabulary * (min(tokens, chunk_tokens(run.state.model.device)) if run.fuses_loss else tokens)


def _unused_bytes(device: torch.device, most: float) -> float:
    return min(room_on_gpu(device), most) - torch.cuda.memory_allocated(device)
