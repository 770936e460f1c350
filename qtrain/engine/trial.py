"""Takes one batch's gradient under several mixes, and leaves no trace in the model or its wrappers.

Each stage is differentiated on its own, while its weights are whole: FSDP2 and DeepSpeed would take a backward pass
through the model for a part of the update. What the decoder does between stages is left out, under every mix alike.
Every rank must make the same calls, and all get the same answers.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qtrain.distributed.agreement import over_ranks
from qtrain.distributed.units import with_unsharded
from qtrain.fused.experts import Experts
from qtrain.fused.head import summed_loss
from qtrain.fused.layer import recomputation_of
from qtrain.fused.leaf import hidden_of
from qtrain.fused.mix import EXACT, Mix, Site
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import layer_state
from qtrain.fused.stock import only_sharding_hooks
from qtrain.model_parts import unwrapped
from qtrain.ops.conditions import Conditions
from qtrain.ops.recompute import without_hooks

_LOSS_SCALE = 1024  # or float16 gradients would underflow, and look like 8-bit error


class NoChain(Exception):
    """The layers do not each take one hidden state to the next."""


class _Stage(NamedTuple):
    module: nn.Module
    forward: Callable[..., Any]  # a layer's also takes a `mix`
    x: Tensor
    conditions: Conditions
    layer: int | None = None  # its index, if it is one


class Trial:
    """`decode` runs the decoder within `run`, which is ours to change. This rank's batch has `count` targets."""

    def __init__(self, run: Pass, decode: Callable[[], Any], count: Tensor) -> None:
        self._run, self._decode, self._scale = run, decode, _LOSS_SCALE / count.clamp(min=1)
        routed = [kind for kind in run.state.fusion.kinds if any(isinstance(x, Experts) for x in kind.leaves.values())]
        run.routings = {index: [] for kind in routed for index in kind.indices}
        self._exact = [part.cpu() for part in self._gradient(EXACT)]  # the memory plan has no room for it

    def cosine(self, mix: Mix) -> float:
        """With the exact gradient, or NaN if that is zero. While B is zero A has no gradient, but B's passes through
        every matmul."""
        sums = self._scale.new_zeros(3)
        for rounded, on_host in zip(self._gradient(mix), self._exact, strict=True):
            exact = on_host.to(rounded.device)
            sums += torch.stack([(exact * rounded).sum(), exact.square().sum(), rounded.square().sum()])
        dot, exact_square, rounded_square = over_ranks(sums)
        return dot / math.sqrt(exact_square * rounded_square) if exact_square * rounded_square else math.nan

    def harms(self, sites: list[Site]) -> dict[Site, float]:
        """How much rounding each site's forward matmul alone would turn the gradient, up to a common factor."""
        harms = {}

        def work(stage: _Stage, x: Tensor, grad: Tensor) -> Tensor:
            own = frozenset(site for site in sites if site[0] == stage.layer)
            exact = _output(stage, x, EXACT) if own else x
            for site in sorted(own):
                harms[site] = _harm(_output(stage, x, Mix("int8", own - {site})) - exact, grad)
            return gradients(hidden_of(stage.forward(x.requires_grad_())), [x], grad)[0]

        grad = self._scale
        for stage in self._last_to_first(EXACT):
            grad = _in_stage(stage, work, grad)
        return dict(zip(sites, over_ranks(torch.stack([harms[site] for site in sites])), strict=True))

    def _gradient(self, mix: Mix) -> Iterator[Tensor]:
        """Of each layer's trained weights."""

        def work(stage: _Stage, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
            weights = [] if stage.layer is None else trained(stage.module)
            return gradients(hidden_of(stage.forward(x.requires_grad_())), [x, *weights], grad)

        grad = self._scale
        for stage in self._last_to_first(mix):
            grad, *own = _in_stage(stage, work, grad)
            if own:
                yield torch.cat([part.flatten().float() for part in own])

    def _last_to_first(self, mix: Mix) -> Iterator[_Stage]:
        with same_dropout(self._run.state.model.device):
            stages = _stages(self._run, self._decode, mix)
        while stages:
            yield stages.pop()


def _harm(error: Tensor, grad: Tensor) -> Tensor:
    """An error in a layer's output counts by the size of that token's gradient."""
    errors, weights = (torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in (error, grad))
    return (errors * weights).square().sum()


def _stages(run: Pass, decode: Callable[[], Any], mix: Mix) -> list[_Stage]:
    """The layers, what the decoder calls after them, and the loss, each with the input that it has under this mix."""
    parts, layers, after, shapes = run.state.parts, list[_Stage](), list[Any](), list[torch.Size]()
    units = dict(zip(parts.layers, parts.layer_list, strict=True))  # a wrapper may be what is sharded

    def around_layer(layer: nn.Module, call: Callable[..., Any], hidden: Tensor) -> Any:
        how = recomputation_of(run, layer, state := layer_state(layer), hidden)
        kept = hidden.cpu() if how and how.offload else hidden
        layers.append(_Stage(units[layer], partial(call, mix=mix), kept, Conditions(hidden), state.index))
        after.clear()
        shapes.extend((hidden.shape, hidden_of(output := call(hidden, mix)).shape))
        return output

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_simple = len(args) == 1 and torch.is_tensor(args[0]) and not kwargs
        after.append(_Stage(module, lambda x: module.forward(x), args[0], Conditions(args[0])) if is_simple else None)

    note.is_qtrain_hook = True  # type: ignore[attr-defined]
    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in set(parts.decoder.children()).difference(parts.layers):
            undo.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        run.around_layer = around_layer
        undo.callback(setattr, run, "around_layer", None)
        hidden = decode()[0]
    inputs = {*shapes, hidden.shape, *(stage and stage.x.shape for stage in after)}
    if inputs != {(*run.own_targets.shape, unwrapped(parts.head).in_features)}:
        raise NoChain

    def loss(x: Tensor) -> Tensor:
        return summed_loss(parts.head, parts.head.forward, x, run.targets_for_head(), run.state.fusion.logits)

    return [*layers, *after, _Stage(parts.head, loss, hidden, Conditions(hidden))]


def _in_stage(stage: _Stage, work: Callable[[_Stage, Tensor, Tensor], Any], grad: Tensor) -> Any:
    x = stage.x.detach().to(grad.device)
    with stage.conditions.same_random_numbers():
        return while_whole(stage.module, x, partial(work, stage, x, grad))


def _output(stage: _Stage, x: Tensor, mix: Mix) -> Tensor:
    with torch.no_grad(), stage.conditions.same_random_numbers():
        return hidden_of(stage.forward(x, mix=mix))


def while_whole(module: nn.Module, x: Tensor, work: Callable[[], Any]) -> Any:
    with only_sharding_hooks(module):
        return with_unsharded(module, x, work)


def trained(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def gradients(out: Tensor, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    with torch.autocast(out.device.type, enabled=False), without_hooks(inputs):  # inside the caller's forward pass
        return torch.autograd.grad(out, inputs, grad, materialize_grads=True)


def same_dropout(device: torch.device) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
