"""Ulysses sequence parallelism: a rank holds a part of each row's tokens, and in attention a part of the heads.

Rows are split inside the model's forward, after documents, positions and targets are taken from the whole row, so no
caller shifts labels or offsets positions. The loss is summed by an exchange whose backward pass also sums. That makes
each rank's gradient N times its share: just what a wrapper's mean over N ranks needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from qtrain.attachments import attached
from qtrain.distributed.agreement import require_same
from qtrain.distributed.exchange import Exchange, check_codec, size_of
from qtrain.distributed.heads import HeadLayout
from qtrain.errors import QtrainError
from qtrain_kernels.sizes import ceil_div

Model = TypeVar("Model", bound=nn.Module)


class Splittable(ABC):
    """The attached state of a model whose forward can split its rows."""

    sequence_group: "SequenceGroup | None" = None

    @abstractmethod
    def why_not_split(self) -> str | None:
        """The cause, if a proof finds that it cannot. Sends nothing."""


def enable_sequence_parallel(model: Model, size: int | None = None, codec: str = "fp8") -> Model:
    """Split every row of a batch among `size` consecutive ranks. Changes `model` in place and returns it.

    Every rank must call this, after `qtrain.optimize`. The ranks of a group then pass the model the same whole batch,
    and each gets the whole result. Their gradients differ, and the mean over them is the batch's: DDP, FSDP2 or
    DeepSpeed over all ranks takes that mean, as it does for data parallelism.

    It first proves on a small batch that the model splits correctly, and else raises on every rank, with the cause.

    Args:
        model: an optimized model.
        size: ranks in a group, which must divide their number; by default all. 1 turns splitting off.
        codec: for the exchanges of heads while training: "fp8", "fp8-full", "int8" or "none". Evaluation uses "none".
    """
    world = size_of(None)
    size = world if size is None else size
    states = (attached(module, Splittable) for module in model.modules())  # type: ignore[type-abstract]
    state = next(filter(None, states), None)
    obstacle = state.why_not_split() if state and size != 1 else None
    facts = {"the size": size, "the codec": codec, "being optimized": state is not None}
    require_same(facts | {"the obstacle to splitting": obstacle}, near=next(model.parameters(), None))
    check_codec(codec)
    if state is None:
        raise QtrainError("sequence parallelism needs a fused model, after qtrain.optimize")
    if obstacle:
        raise QtrainError(f"sequence parallelism cannot split this model's rows, because of {obstacle}")
    if not isinstance(size, int) or size < 1 or world % size:
        raise QtrainError(f"{world} ranks cannot form sequence-parallel groups of {size!r}")
    state.sequence_group = SequenceGroup(dist.new_subgroups(size)[0], codec) if size > 1 else None
    return model


class SequenceGroup:
    """One rank's side of a group. Rows are padded on the right to equal parts, where no real token can look."""

    def __init__(self, group: Any, codec: str) -> None:
        self.group, self.size, self.rank = group, dist.get_world_size(group), dist.get_rank(group)
        self.exchange, self._exact = Exchange(group, codec), Exchange(group, "none")

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a process group cannot be copied

    def require_same_batch(self, inputs: dict[str, Tensor | None]) -> None:
        """Other shapes would hang the ranks, and other values would train on rows spliced from several."""
        facts = {name: _summary(tensor) for name, tensor in inputs.items() if tensor is not None}
        advice = (
            "; the ranks of a sequence-parallel group must be given the same batch. Shard the data by "
            f"rank // {self.size}, and not with Accelerate's or Trainer's loader"
        )
        require_same(facts, self.group, advice, near=next(tensor for tensor in inputs.values() if tensor is not None))

    def part_length(self, length: int) -> int:
        return ceil_div(length, self.size)

    def part(self, whole: Tensor, filler: int | None = None, axis: int = 1) -> Tensor:
        """This rank's tokens. The filler is by default the row's last, since a model may divide by a token's length."""
        length, tokens = self.part_length(whole.shape[axis]), whole.movedim(axis, 0)
        own, last = tokens[self.rank * length : (self.rank + 1) * length], tokens[-1:]
        last = last if filler is None else torch.full_like(last, filler)
        pieces = own, last.expand(length - len(own), *last.shape[1:])
        return torch.cat([piece.movedim(0, axis) for piece in pieces], axis).contiguous()

    def whole(self, part: Tensor, length: int, axis: int = 1) -> Tensor:
        """Every rank's tokens, joined. The backward pass sums the ranks' gradients."""
        rows = part.reshape(part.shape[:axis].numel(), part.shape[axis], 1, -1)
        (joined,) = self._exact([rows.expand(-1, -1, self.size, -1)], "heads")
        return joined.view(*part.shape[:axis], -1, *part.shape[axis:][1:]).narrow(axis, 0, length)

    def total(self, share: Tensor) -> Tensor:
        return self.whole(share.reshape(1, 1), self.size).sum()

    def preceding(self, part: Tensor, count: int) -> Tensor:
        """The `count` tokens before this rank's, or as many as there are. Only the parts' ends are sent."""
        ends = part[:, -max(count, 1) :]
        earlier = self.whole(ends, self.rank * ends.shape[1])
        return earlier[:, max(0, earlier.shape[1] - count) :]

    def attend(
        self,
        attention: Callable[..., Tensor],
        length: int,
        is_training: bool,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Run `attention` on this rank's heads of whole rows, which are `length` tokens long."""
        exchange = self.exchange if is_training else self._exact
        layout = HeadLayout.choose(q.shape[2], k.shape[2], self.size)
        heads = _to_heads(exchange, [layout.spread_queries(q), layout.spread_keys(k), layout.spread_keys(v)], length)
        if sinks is not None:
            sinks = layout.spread_queries(sinks.view(1, 1, -1, 1)).view(self.size, -1)[self.rank]
        return layout.collect(self._to_tokens(exchange, attention(*heads, sinks=sinks, **options)))

    def recur(self, rule: Callable[..., Tensor], length: int, is_training: bool, *operands: Tensor) -> Tensor:
        """The same for a delta rule of q, k, v and its gates. There it is values that share a head of q and k.

        Gates have one number for each head, and are never rounded.
        """
        (q, k, v, *gates), exchange = operands, self.exchange if is_training else self._exact
        layout = HeadLayout.choose(v.shape[2], k.shape[2], self.size)
        heads = _to_heads(exchange, [layout.spread_keys(q), layout.spread_keys(k), layout.spread_queries(v)], length)
        gates = _to_heads(self._exact, [layout.spread_queries(gate[..., None]) for gate in gates], length)
        return layout.collect(self._to_tokens(exchange, rule(*heads, *(gate[..., 0] for gate in gates))))

    def _to_tokens(self, exchange: Exchange, heads: Tensor) -> Tensor:
        if missing := -heads.shape[1] % self.size:
            heads = F.pad(heads, (0, 0, 0, 0, 0, missing))
        return exchange([heads], "tokens")[0]


def _to_heads(exchange: Exchange, parts: Sequence[Tensor], length: int) -> list[Tensor]:
    return [x if x.shape[1] == length else x[:, :length] for x in exchange(parts, "heads")]


def _summary(tensor: Tensor) -> str:
    """Floats, which ranks may round apart, are compared by their shape alone."""
    if tensor.is_floating_point():
        return str(list(tensor.shape))
    weights = torch.arange(1, tensor.numel() + 1, device=tensor.device)
    return f"{list(tensor.shape)} with checksum {int((tensor.flatten() * weights).sum())}"
