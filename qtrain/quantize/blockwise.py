"""Runs a model one block at a time over many windows of text, whose hidden states wait in the host's memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qtrain.errors import QtrainError


class BlockCall(NamedTuple):
    """A block with the arguments that the model gives it. Windows have one length, so those serve them all."""

    block: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device

    def __call__(self, hidden: Tensor) -> Tensor:
        """For one window, `[1, length, width]`."""
        out = self.block(hidden.to(self.device), *self.args, **self.kwargs)
        return out[0] if isinstance(out, tuple) else out

    def advance(self, windows: Sequence[Tensor]) -> None:
        for hidden in windows:
            hidden.copy_(self(hidden))


class Shell:
    """All of a model but its blocks: what comes before the first and after the last, as its own forward runs it.

    Of the blocks, the first must have its weights when this is built.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], window: Tensor, device: torch.device) -> None:
        self._model, self._blocks, self._device = model, blocks, device
        self.calls: list[BlockCall] = []
        outputs: list[Any] = []

        def record(block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if outputs and hidden is not (outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]):
                raise QtrainError("this model does more between its blocks than hand on their output")
            self.calls.append(BlockCall(block, args, kwargs, device))
            if not outputs:
                outputs.append(type(block).forward(block, hidden, *args, **kwargs))
            return outputs[0]

        with self._on_device(record):
            self._run(window)
        if [call.block for call in self.calls] != list(blocks):
            raise QtrainError("this model does not run each of its blocks once, in order")
        self._extras = outputs[0][1:] if isinstance(outputs[0], tuple) else None

    def embed(self, windows: Tensor) -> list[Tensor]:
        """The first block's inputs."""
        inputs = []

        def keep(block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            call = self.calls[self._blocks.index(block)]
            if not _same_tensors((args, kwargs), (call.args, call.kwargs)):
                raise QtrainError("this model gives its blocks more of the text than the hidden states")
            if block is self._blocks[0]:
                inputs.append(torch.empty_like(hidden, device="cpu", pin_memory=hidden.is_cuda).copy_(hidden))
            return self._as_output(hidden)

        with self._on_device(keep):
            for window in windows:
                self._run(window, logits_to_keep=1)
        return inputs

    def perplexity(self, windows: Tensor, outputs: Sequence[Tensor]) -> float:
        """Given the last block's outputs."""
        losses: list[Tensor] = []
        with self._on_device(lambda *_, **__: self._as_output(outputs[len(losses)].to(self._device))):
            for window in windows:
                losses.append(self._run(window, labels=window[None].to(self._device)).loss)
        return torch.stack(losses).double().mean().exp().item()

    def _run(self, window: Tensor, **options: Any) -> Any:
        return self._model(input_ids=window[None].to(self._device), use_cache=False, **options)

    def _as_output(self, hidden: Tensor) -> Any:
        return hidden if self._extras is None else (hidden, *self._extras)

    @contextmanager
    def _on_device(self, stand_in: Callable[..., Any]) -> Iterator[None]:
        """The embedding and the head are on the device only for this time, and `stand_in` is every block's forward."""
        inside = {part for block in self._blocks for part in block.modules()}
        owners = [module for module in self._model.modules() if module not in inside]
        own = [itertools.chain(owner.parameters(recurse=False), owner.buffers(recurse=False)) for owner in owners]
        tensors = set(itertools.chain(*own))
        for block in self._blocks:
            block.forward = partial(stand_in, block)
        for tensor in tensors:
            tensor.data = tensor.data.to(self._device)
        try:
            yield
        finally:
            for tensor in tensors:
                tensor.data = tensor.data.cpu()
            for block in self._blocks:
                del block.forward


def _same_tensors(first: Any, second: Any) -> bool:
    left, right = ([leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)] for tree in (first, second))
    return len(left) == len(right) and all(map(torch.equal, left, right))
