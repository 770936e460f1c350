"""Takes a backward graph's gradients out of its pool, into tensors that are new at each replay.

Small ones wait in the pool, and leave in one copy for each dtype. A large one leaves as soon as it is made, or the pool
would hold a second set of them: gigabytes, with adapters on experts.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from qtrain.engine.graphs.capture import Capturer, NotReplayable, Replay
from qtrain_kernels.indirect import copy_to_address

LEAST_SENT = 2**22  # bytes; for less, a launch of its own costs more than the copy


class Outlet:
    """Make it before the capture, in which `collect` is then given the leaves' gradients."""

    def __init__(self, capturer: Capturer, leaves: Sequence[Tensor]) -> None:
        self._capturer, self._leaves = capturer, [torch.empty_like(leaf, device="meta") for leaf in leaves]
        self._sent: list[int] = []
        self._waiting: defaultdict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        large = [index for index, leaf in enumerate(leaves) if leaf.requires_grad and leaf.nbytes >= LEAST_SENT]
        self._addresses = torch.zeros(len(large), dtype=torch.int64, device=capturer.device)
        for index in large:
            leaves[index].register_hook(partial(self._send, index))

    @property
    def indices(self) -> list[int]:
        """Of the leaves that have a gradient, in the order that `run` gives those."""
        return [*self._sent, *(index for own in self._waiting.values() for index in own)]

    def collect(self, grads: dict[int, Tensor | None]) -> None:
        found = {index: grad for index, grad in grads.items() if grad is not None}
        if not found or any(grad.is_sparse for grad in found.values()):
            raise NotReplayable("the gradient is sparse, or there is none")
        # All at once, or one that has to be copied could take the place of the last such copy.
        flat = {index: grad.flatten() for index, grad in found.items() if index not in self._sent}
        for index, grad in flat.items():
            self._waiting[grad.dtype][index] = self._capturer.unowned(grad)

    def run(self, backward: Replay) -> list[Tensor]:
        device, sent = self._capturer.device, [self._leaves[index] for index in self._sent]
        grads = [like.new_empty(like.shape, device=device) for like in sent]
        if grads:
            addresses = torch.tensor([grad.data_ptr() for grad in grads])
            self._addresses[: len(grads)].copy_(addresses, non_blocking=True)
        backward()
        for own in self._waiting.values():
            grads += _unflatten_dense_tensors(torch.cat(list(own.values())), [self._leaves[index] for index in own])
        return grads

    def _send(self, index: int, grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.is_sparse:
            return None
        copy_to_address(grad, self._addresses[len(self._sent)])
        self._sent.append(index)
        return grad.new_empty(()).expand(grad.shape)
