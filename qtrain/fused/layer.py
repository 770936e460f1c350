"""A decoder layer's forward: transformers' own over fused leaves, kept or recomputed."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GradientCheckpointingLayer

from qtrain.fused import llama
from qtrain.fused.causal_lm import PASS
from qtrain.fused.leaf import CHECKPOINTS, Scope, current_scope, leaf_forward, swap_in
from qtrain.fused.mix import EXACT, Mix
from qtrain.fused.model_pass import Pass, is_no_mask
from qtrain.fused.same_routing import SameRouting
from qtrain.fused.state import LayerState, layer_state
from qtrain.fused.swap import Forward
from qtrain.ops.recompute import Recomputation, recomputed, tiled


def swap_layer(layer: Any) -> None:
    swap_in(layer, _layer_forward)
    for part in layer.modules():  # transformers would recompute one of these outside the layer's scope
        if isinstance(part, GradientCheckpointingLayer):
            swap_in(part, leaf_forward)


def _layer_forward(layer: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    scope, get_pass = current_scope(), kwargs.pop(PASS, None)
    if not (run := get_pass() if get_pass else scope and scope.run):
        return stock_forward(*args, **kwargs)
    hidden, *rest = (None if is_no_mask(value) else value for value in args or [kwargs.pop("hidden_states")])
    kwargs = {name: None if is_no_mask(value) else value for name, value in kwargs.items()}
    work = partial(_run_layer, layer, stock_forward)
    if run.around_layer:
        return run.around_layer(layer, partial(work, run, rest, kwargs), hidden)
    if run.replay_layer:
        return run.replay_layer(run, layer, work, {"hidden": hidden, "args": rest, "kwargs": kwargs})
    return work(run, rest, kwargs, hidden)


def _run_layer(
    layer: Any,
    stock_forward: Forward,
    run: Pass,
    args: list[Any],
    kwargs: dict[str, Any],
    hidden: Any,
    mix: Mix | None = None,
    state: LayerState | None = None,
) -> Any:
    state = state or layer_state(layer)
    # Evaluation and generation stay exact: they should show the model that will be served.
    rounds = torch.is_grad_enabled() or run.is_reference or (layer.training and not run.generates)
    mix = (mix or run.mix) if rounds else EXACT

    def forward(kwargs: dict[str, Any], hidden: Tensor) -> Any:
        state.matmuls.clear()
        scope = Scope.of(run, state, layer, mix)
        if state.is_llama and not args and (attend := llama.attention_if_plain(scope, layer, hidden, kwargs)):
            return llama.run_layer(scope, layer, hidden, kwargs["position_embeddings"], attend)
        with scope.entered(), SameRouting(run.routings[state.index]) if state.index in run.routings else nullcontext():
            return stock_forward(hidden, *args, **kwargs)

    if not layer.training or run.generates or not (how := recomputation_of(run, layer, state, hidden)):
        return forward(kwargs, hidden)
    if not torch.is_grad_enabled():
        with tiled(how):
            return forward(kwargs, hidden)
    before = _with_own_mappings(kwargs)
    return recomputed(partial(forward, kwargs), lambda x: forward(_with_own_mappings(before), x), hidden, how)


def recomputation_of(run: Pass, layer: Any, state: LayerState, hidden: Tensor) -> Recomputation | None:
    """As planned, or else as transformers' gradient checkpointing asks."""
    return state.recomputation or (run.state.checkpointing(hidden) if vars(layer).get(CHECKPOINTS) else None)


def _with_own_mappings(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Layers share keys and values through one. A second run must find it as the first did, and leave it alone."""
    return {name: copy.copy(value) if isinstance(value, Mapping) else value for name, value in kwargs.items()}
