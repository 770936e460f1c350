"""The KL divergence of a model's next token from a teacher's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain_kernels.cross_entropy import IGNORED, LogitTransform

_ROWS_IN_FLOAT32 = 256


class Lesson(NamedTuple):
    """A teacher's distribution for each token of a batch, as the input of its head."""

    hidden: Tensor
    head: Callable[[Tensor], Tensor]
    transform: LogitTransform

    def divergences(self, logits: Tensor, taught: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
        """For each row of both heads' outputs, or 0 where its target is `IGNORED`.

        Heads of one vocabulary may be padded to different widths. What the teacher's lacks has no probability.
        """
        own = transform(logits.float()).log_softmax(-1)[:, : taught.shape[1]]
        wanted = self.transform(taught[:, : logits.shape[1]].float()).log_softmax(-1)
        return F.kl_div(own, wanted, reduction="none", log_target=True).sum(-1).masked_fill(targets == IGNORED, 0)

    def overwrite(self, logits: Tensor, hidden: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
        """The same for rows of its `hidden`, and `logits` then holds their gradient."""
        losses = []
        tiles = (x.split(_ROWS_IN_FLOAT32) for x in (logits, self.head(hidden), targets))
        for own, taught, own_targets in zip(*tiles, strict=True):
            with torch.enable_grad():
                loss = self.divergences(leaf := own.detach().requires_grad_(), taught, own_targets, transform)
            own.copy_(torch.autograd.grad(loss, leaf, torch.ones_like(loss))[0])
            losses.append(loss.detach())
        return torch.cat(losses)
