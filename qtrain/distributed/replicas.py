"""Keeps the replicas of a trained weight in step, where no wrapper does."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors

_BUCKET_BYTES = 2**28  # which are copied at once


def average_gradients(weights: Iterable[Tensor], group: Any = None) -> None:
    """Every rank of the group must call this, and have gradients for the same weights."""
    for grads in _take_tensors([weight.grad for weight in weights if weight.grad is not None], _BUCKET_BYTES):
        dist.all_reduce(mean := _flatten_dense_tensors(grads).div_(dist.get_world_size(group)), group=group)
        torch._foreach_copy_(grads, _unflatten_dense_tensors(mean, grads))
