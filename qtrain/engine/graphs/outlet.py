"""Takes a backward graph's gradients out of its pool, into tensors that are new at each replay.

They leave as they are made, or the pool would hold a second set of them: gigabytes, with adapters on experts. Small
ones go in bundles, since a launch for each would cost more than the copy.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from qtrain.engine.graphs.capture import NotReplayable, Replay
from qtrain_kernels.indirect import copy_to_address

BUNDLE_BYTES = 2**24  # a gradient of a quarter of that goes alone


class Outlet:
    """Make it before the capture, in which `collect` is then given the leaves' gradients."""

    def __init__(self, leaves: Sequence[Tensor], device: torch.device) -> None:
        self._leaves = [torch.empty_like(leaf, device="meta") for leaf in leaves]
        self._bundles: list[dict[int, Tensor]] = []  # that have been sent, each with its leaves by index
        self._sizes: list[tuple[int, torch.dtype]] = []
        self._waiting: defaultdict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        self._addresses = torch.zeros(len(leaves), dtype=torch.int64, device=device)
        for index, leaf in enumerate(leaves):
            if leaf.requires_grad:
                leaf.register_hook(partial(self._take, index))

    @property
    def indices(self) -> list[int]:
        """Of the leaves that have a gradient, in the order that `run` gives those."""
        return [index for bundle in self._bundles for index in bundle]

    def collect(self, grads: Sequence[Tensor | None]) -> None:
        while self._waiting:
            self._send(self._waiting.popitem()[1])
        if not self._bundles or any(grad is not None and grad.is_sparse for grad in grads):
            raise NotReplayable("the gradient is sparse, or there is none")

    def run(self, backward: Replay) -> list[Tensor]:
        flats = [self._addresses.new_empty(size, dtype=dtype) for size, dtype in self._sizes]
        self._addresses[: len(flats)].copy_(torch.tensor([flat.data_ptr() for flat in flats]), non_blocking=True)
        backward()
        pairs = zip(flats, self._bundles, strict=True)
        return [grad for flat, bundle in pairs for grad in _unflatten_dense_tensors(flat, list(bundle.values()))]

    def _take(self, index: int, grad: Tensor | None) -> Tensor | None:
        """Autograd keeps what this returns to the end."""
        if grad is None or grad.is_sparse:
            return None
        if 4 * grad.nbytes >= BUNDLE_BYTES:
            self._send({index: grad})
        else:
            (waiting := self._waiting[grad.dtype])[index] = grad
            if sum(each.nbytes for each in waiting.values()) >= BUNDLE_BYTES:
                self._send(self._waiting.pop(grad.dtype))
        return grad.new_empty(()).expand(grad.shape)

    def _send(self, grads: dict[int, Tensor]) -> None:
        flat = _flatten_dense_tensors(list(grads.values()))
        copy_to_address(flat, self._addresses[len(self._bundles)])
        self._bundles.append({index: self._leaves[index] for index in grads})
        self._sizes.append((len(flat), flat.dtype))
