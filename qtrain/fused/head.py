"""The head, which in a call with labels computes the loss without ever holding all the logits."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qtrain.formats.base import Weight
from qtrain.fused.leaf import current_scope
from qtrain.fused.lora_modules import active_adapters, base_of, why_not_fused
from qtrain.fused.swap import Forward, swap_forward
from qtrain.layers.backends import SHARED
from qtrain.layers.frozen import compute_dtype_of
from qtrain.layers.linear import stored_weight
from qtrain.layers.placed import backend_of
from qtrain.layers.streams import is_capturing, start_fetching
from qtrain.ops.chunked_loss import ChunkedLoss, LogitTransform
from qtrain.ops.divergence import Lesson
from qtrain_kernels.cross_entropy import IGNORED, cross_entropy

# Each chunk reads the whole head again. On a GPU, twice as many rows would spare at most 1% of a step.
_GPU_CHUNK_TOKENS, _CPU_CHUNK_TOKENS = 1024, 256
_LEAST_SKIPPED = 1 / 32  # of the rows; fewer are not worth a copy of the rest


def chunk_tokens(device: torch.device) -> int:
    return _GPU_CHUNK_TOKENS if device.type == "cuda" else _CPU_CHUNK_TOKENS


def swap_head(head: nn.Module) -> None:
    swap_forward(head, _head_forward, __call__=_call_head)


def _call_head(head: Any, *args: Any, **kwargs: Any) -> Any:
    """Outside its hooks, since sharding must find the loss in what a call returns."""
    call = partial(nn.Module.__call__, head)
    if (scope := current_scope()) and scope.run.around_head and head is scope.run.state.parts.head:
        return scope.run.around_head(call, *args, **kwargs)
    return call(*args, **kwargs)


def _head_forward(head: nn.Module, stock_forward: Forward, *args: Any, loss_of: Any = None, **kwargs: Any) -> Tensor:
    """The logits, or with targets and a transform the summed loss. Sharding fetches the weight only for this call."""
    return summed_loss(head, stock_forward, *args, *loss_of) if loss_of else stock_forward(*args, **kwargs)


class Targets:
    """Make it before the layers are launched: the count of those that are not `IGNORED` is then on the host by the time
    the head needs it, and reading it stalls nothing."""

    def __init__(self, ids: Tensor, lesson: Lesson | None = None) -> None:
        """With a `lesson`, the ids only say which tokens count."""
        self.lesson = lesson
        self._ids = ids.flatten()
        self._count = ids.numel if is_capturing(ids.device) else start_fetching((ids != IGNORED).sum())

    def with_rows(self, hidden: Tensor) -> list[Tensor]:
        """The rows that have a target, perhaps among a few others; their targets; and any lesson's rows."""
        by_token = [hidden.flatten(0, -2), ids := self._ids.to(hidden.device)]
        by_token += [self.lesson.hidden.flatten(0, -2)] if self.lesson else []
        if (count := int(self._count())) > (1 - _LEAST_SKIPPED) * len(ids):
            return by_token
        rows = torch.nonzero_static(ids != IGNORED, size=count)[:, 0]
        return [x.index_select(0, rows) for x in by_token]


def summed_loss(
    head: nn.Module,
    forward: Forward,
    hidden: Tensor,
    given: Targets,
    logits: LogitTransform,
    scratch: Tensor | None = None,
) -> Tensor:
    hidden, targets, *taught = given.with_rows(hidden)
    chunk, lesson = chunk_tokens(hidden.device), given.lesson

    def overwrite(own: Tensor, rows: slice) -> Tensor:
        if lesson:
            return lesson.overwrite(own, taught[0][rows], targets[rows], logits)
        return cross_entropy(own, targets[rows], logits)

    if is_frozen_linear(head):
        needs_grad = torch.is_grad_enabled() and hidden.requires_grad
        form, tensors = stored_weight(base := base_of(head))
        weight = Weight(form, backend_of(base).fetch(tensors, hidden.device))
        hidden = hidden.to(compute_dtype_of(hidden))
        return ChunkedLoss.apply(hidden, weight, chunk, needs_grad, overwrite, scratch)

    def chunk_loss(rows: Tensor, row_targets: Tensor, *taught: Tensor) -> Tensor:
        if lesson:
            return lesson.divergences(forward(rows), lesson.head(*taught), row_targets, logits).sum()
        return F.cross_entropy(logits(forward(rows).float()), row_targets, reduction="sum")

    chunks = zip(*(x.split(chunk) for x in (hidden, targets, *taught)), strict=True)
    return torch.stack([checkpoint(chunk_loss, *rows, use_reentrant=False) for rows in chunks]).sum()


def is_frozen_linear(head: nn.Module) -> bool:
    """One rank may ask alone, so it reads no weight as an attribute, which ZeRO-3 would gather."""
    if why_not_fused(head, may_be_sharded=True) or active_adapters(head):
        return False
    return base_of(head)._parameters.get("bias") is None and backend_of(base_of(head)).name in SHARED
