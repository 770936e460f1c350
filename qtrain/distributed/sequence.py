"""Ulysses sequence parallelism: a rank holds a part of each row's tokens, and in attention a part of the heads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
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

    @property
    @abstractmethod
    def can_split(self) -> bool: ...


def enable_sequence_parallel(model: Model, size: int | None = None, codec: str = "fp8") -> Model:
    """Split every row of a batch among `size` consecutive ranks. Changes `model` in place and returns it.

    Every rank must call this, after `qtrain.optimize`. The ranks of a group then pass the model the same whole batch,
    and each gets the whole result. Their gradients differ, and the mean over them is the batch's: DDP, FSDP2 or
    DeepSpeed over all ranks takes that mean, as it does for data parallelism.

    Args:
        model: an optimized model.
        size: ranks in a group, which must divide their number; by default all. 1 turns splitting off.
        codec: for attention's exchanges while training: "fp8", "fp8-full", "int8" or "none". Evaluation uses "none".
    """
    world = size_of(None)
    size = world if size is None else size
    states = (attached(module, Splittable) for module in model.modules())  # type: ignore[type-abstract]
    state = next(filter(None, states), None)
    facts = {"the size": size, "the codec": codec, "being optimized": state is not None}
    require_same(facts, near=next(model.parameters(), None))
    check_codec(codec)
    if state is None or (size != 1 and not state.can_split):
        raise QtrainError("sequence parallelism needs a Llama, Mistral, Qwen2 or Qwen3 model, after qtrain.optimize")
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

    def part(self, whole: Tensor, filler: int = 0) -> Tensor:
        """This rank's tokens of `[B, S, ...]`."""
        length = ceil_div(whole.shape[1], self.size)
        return _padded(whole[:, self.rank * length : (self.rank + 1) * length], length, filler).contiguous()

    def whole(self, part: Tensor, length: int) -> Tensor:
        """Every rank's `[B, S, H]`, joined. The backward pass sums the ranks' gradients."""
        (joined,) = self._exact([part[:, :, None].expand(-1, -1, self.size, -1)], "heads")
        return joined[:, :length, 0]

    def total(self, share: Tensor) -> Tensor:
        return self.whole(share.reshape(1, 1, 1), self.size).sum()

    def attend(
        self,
        attention: Callable[..., Tensor],
        length: int,
        is_training: bool,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        **options: Any,
    ) -> Tensor:
        """Run `attention` on this rank's heads of whole rows, which are `length` tokens long."""
        exchange = self.exchange if is_training else self._exact
        layout = HeadLayout.choose(q.shape[2], k.shape[2], self.size)
        heads = exchange([layout.spread_queries(q), layout.spread_keys(k), layout.spread_keys(v)], "heads")
        padded_length = heads[0].shape[1]
        out = attention(*(x if length == padded_length else x[:, :length] for x in heads), **options)
        return layout.collect(*exchange([_padded(out, padded_length, 0)], "tokens"))


def _padded(x: Tensor, length: int, filler: int) -> Tensor:
    return x if x.shape[1] == length else F.pad(x, [0, 0] * (x.ndim - 2) + [0, length - x.shape[1]], value=filler)


def _summary(tensor: Tensor) -> str:
    """Floats, which ranks may round apart, are compared by their shape alone."""
    if tensor.is_floating_point():
        return str(list(tensor.shape))
    weights = torch.arange(1, tensor.numel() + 1, device=tensor.device)
    return f"{list(tensor.shape)} with checksum {int((tensor.flatten() * weights).sum())}"
