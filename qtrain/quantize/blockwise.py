"""Runs a model one block at a time over many windows of text, whose hidden states wait in the host's memory."""

import copy
import itertools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from qtrain.errors import QtrainError

_MORE_BETWEEN = "this model does more between its blocks than hand on their output"


class Reached(Exception):
    """Ends a forward pass at the module that is being watched."""


@dataclass
class Window:
    """All that one window of text brings to a block."""

    hidden: Tensor
    # By block and place among its arguments: those that depend on the text, such as Gemma 4's per-layer inputs.
    arguments: dict[int, dict[int, Tensor]] = field(default_factory=dict)
    # By keyword: what earlier blocks left in a mapping for later ones, such as shared keys and values.
    shared: dict[str, dict[Any, Any]] = field(default_factory=dict)

    def clone(self) -> Self:
        return replace(self, hidden=self.hidden.clone(), shared=dict(self.shared))


class BlockCall(NamedTuple):
    """A block with the arguments that the model gives it. Windows have one length, so most of those serve them all."""

    block: nn.Module
    depth: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mappings: dict[str, MutableMapping[Any, Any]]  # the keywords that blocks share through, each still empty
    device: torch.device

    def __call__(self, window: Window) -> Tensor:
        return self._run(window)[0]

    def advance(self, windows: Sequence[Window]) -> None:
        for window in windows:
            hidden, mappings = self._run(window)
            window.hidden.copy_(hidden)
            for name, mapping in mappings.items():
                window.shared[name] = tree_map_only(Tensor, Tensor.cpu, dict(mapping))

    def _run(self, window: Window) -> tuple[Tensor, dict[str, MutableMapping[Any, Any]]]:
        own = window.hidden, window.arguments.get(self.depth, {}), window.shared
        hidden, arguments, shared = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), own)
        leaves, layout = tree_flatten((self.args, self.kwargs))
        args, kwargs = tree_unflatten([arguments.get(place, leaf) for place, leaf in enumerate(leaves)], layout)
        mappings = {name: copy.copy(empty) for name, empty in self.mappings.items()}
        for name, entries in shared.items():
            mappings[name].update(entries)
        out = self.block(hidden, *args, **kwargs, **mappings)
        return out[0] if isinstance(out, tuple) else out, mappings


class Shell:
    """All of a model but its blocks: what comes before the first and after the last, as its own forward runs it.

    Of the blocks, the first must have its weights when this is built.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], window: Tensor, device: torch.device) -> None:
        self._model, self._blocks, self._device = model, blocks, device
        self.calls: list[BlockCall] = []
        outputs: list[Any] = []
        mappings: dict[str, MutableMapping[Any, Any]] = {}

        def record(block: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not outputs:
                empty = (name for name, value in kwargs.items() if isinstance(value, MutableMapping) and not value)
                mappings.update({name: copy.copy(kwargs[name]) for name in empty})
                outputs.append(type(block).forward(block, hidden_states, *args, **kwargs))
            elif not hidden_states.is_set_to(outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]):
                raise QtrainError(_MORE_BETWEEN)
            self.calls.append(BlockCall(block, len(self.calls), args, _without(kwargs, mappings), mappings, device))
            return outputs[0]

        with self._on_device(record):
            self._run(window)
        if [call.block for call in self.calls] != list(blocks):
            raise QtrainError("this model does not run each of its blocks once, in order")
        self._extras = outputs[0][1:] if isinstance(outputs[0], tuple) else None

    def embed(self, windows: Tensor) -> list[Window]:
        """As they come to the first block."""
        embedded: list[Window] = []

        def keep(block: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            call = self.calls[self._blocks.index(block)]
            if call.depth == 0:
                on_host = torch.empty_like(hidden_states, device="cpu", pin_memory=hidden_states.is_cuda)
                embedded.append(Window(on_host.copy_(hidden_states)))
            embedded[-1].arguments[call.depth] = _own_arguments(call, args, _without(kwargs, call.mappings))
            if block is self._blocks[-1]:
                raise Reached
            # NaN marks whatever the model makes of a block's output, which is not known yet.
            return tree_map_only(Tensor, _unknown, self._as_output(hidden_states))

        with self._on_device(keep):
            for window in windows:
                with suppress(Reached):
                    self._run(window)
        return embedded

    def perplexity(self, windows: Tensor, outputs: Sequence[Window]) -> float:
        """Given the last block's outputs."""
        losses: list[Tensor] = []
        with self._on_device(lambda *_, **__: self._as_output(outputs[len(losses)].hidden.to(self._device))):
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


def _without(kwargs: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in names}


def _unknown(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, torch.nan) if tensor.is_floating_point() else tensor


def _own_arguments(call: BlockCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, Tensor]:
    """The tensors that differ from the call's, by their place."""
    given, usual = tree_leaves((args, kwargs)), tree_leaves((call.args, call.kwargs))
    if list(map(torch.is_tensor, given)) != list(map(torch.is_tensor, usual)):
        raise QtrainError("this model gives its blocks other kinds of argument from one text to the next")
    pairs = enumerate(zip(given, usual, strict=True))
    own = {place: new for place, (new, old) in pairs if isinstance(new, Tensor) and not torch.equal(new, old)}
    if call.depth and any(tensor.isnan().all() for tensor in own.values()):
        raise QtrainError(_MORE_BETWEEN)
    return {place: tensor.cpu() for place, tensor in own.items()}
