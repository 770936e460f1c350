"""Under expert parallelism a module holds a share of its layer's experts, and tokens travel to the other shares."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import torch.distributed as dist
from torch import Tensor, nn

from qtrain.attachments import attach, attached
from qtrain.errors import QtrainError
from qtrain.layers.experts.stacks import is_experts, projection_shape

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # of tokens, their choices and their weights

_is_alone = ContextVar("is_alone", default=False)


class Share(NamedTuple):
    """One of `size` equal runs of consecutive experts."""

    number: int
    size: int
    dispatch: Any = None  # takes the module, a function as `Experts` for this share, and that one's arguments

    @classmethod
    def of_this_rank(cls, size: object) -> Self:
        """In groups of so many consecutive ranks."""
        if not dist.is_initialized():
            raise QtrainError("expert parallelism needs torch.distributed; create an Accelerator first")
        if not isinstance(size, int) or size < 1 or dist.get_world_size() % size:
            raise QtrainError(f"{dist.get_world_size()} ranks cannot form expert-parallel groups of {size!r}")
        return cls(dist.get_rank() % size, size)

    def among(self, experts: int) -> slice:
        return slice(self.number * experts // self.size, (self.number + 1) * experts // self.size)


def share_of(module: nn.Module) -> Share | None:
    return attached(module, Share)


def held_shares(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if share_of(module)}


def whole_count(experts: Any) -> int:
    """Of the layer's experts, on all ranks."""
    return projection_shape(experts, "down_proj")[0] * (share.size if (share := share_of(experts)) else 1)


def keep_share(model: nn.Module, share: Share) -> None:
    """Drop the weights of all other experts. Adapters stay whole, as PEFT makes and loads them."""
    if not (modules := list(filter(is_experts, model.modules()))):
        raise QtrainError("expert parallelism needs a model with routed experts")
    if uneven := [count for count in map(whole_count, modules) if count % share.size]:
        raise QtrainError(f"{share.size} ranks cannot share {uneven[0]} experts equally")
    for experts in modules:
        own = share.among(whole_count(experts))
        for weight in experts.parameters():
            weight.data = weight.data[own].clone()
        attach(experts, share)


def wherever_held(experts: Any, forward: Experts, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """The whole layer's result, where `forward` knows only the experts that this module holds."""
    if not (share := share_of(experts)):
        return forward(x, choices, weights)
    if _is_alone.get():
        return forward(x, choices % projection_shape(experts, "down_proj")[0], weights)
    if not share.dispatch:
        raise QtrainError("this model holds only a share of its experts; call enable_expert_parallel before it runs")
    return share.dispatch(experts, forward, x, choices, weights)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """For timing and measuring. Nothing is sent, and a share does as much work as under even routing."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)
