"""The head's forward, which can return the loss in place of the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qtrain.formats.base import Weight
from qtrain.fused.lora_modules import adapters_of, base_of, why_not_fused
from qtrain.fused.swap import Forward
from qtrain.layers.backends import SHARED
from qtrain.layers.frozen import compute_dtype_of
from qtrain.layers.linear import backend_of, stored_weight
from qtrain.ops.cross_entropy import LinearCrossEntropy, LogitTransform
from qtrain_kernels.cross_entropy import IGNORED

# Each chunk reads the whole head again, which a GPU hides only behind about 2,000 rows.
GPU_CHUNK_TOKENS = 2048
CPU_CHUNK_TOKENS = 256


def head_forward(
    head: nn.Module, stock_forward: Forward, hidden: Tensor, *args: Any, targets: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """The logits, or with `targets` the summed loss. It runs as the head's forward because sharding fetches the
    head's weight only for that call."""
    if targets is None:
        return stock_forward(hidden, *args, **kwargs)

    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if not hidden.is_cuda:  # on a GPU, counting the targets would stall the queue
        hidden, targets = hidden[targets != IGNORED], targets[targets != IGNORED]
    chunk = GPU_CHUNK_TOKENS if hidden.is_cuda else CPU_CHUNK_TOKENS

    if is_frozen_linear(head):
        needs_grad = torch.is_grad_enabled() and hidden.requires_grad
        form, tensors = stored_weight(base := base_of(head))
        weight = Weight(form, backend_of(base).fetch(tensors, hidden.device))
        return LinearCrossEntropy.apply(
            hidden.to(compute_dtype_of(hidden)), targets, weight, chunk, needs_grad, LogitTransform()
        )

    def chunk_loss(rows: Tensor, row_targets: Tensor) -> Tensor:
        return F.cross_entropy(stock_forward(rows).float(), row_targets, reduction="sum")

    chunks = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.stack([checkpoint(chunk_loss, *pair, use_reentrant=False) for pair in chunks]).sum()


def is_frozen_linear(head: nn.Module) -> bool:
    if why_not_fused(head, may_be_sharded=True) or adapters_of(head):
        return False
    return base_of(head).bias is None and backend_of(base_of(head)).name in SHARED
