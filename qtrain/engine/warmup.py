"""Tries a layer of each kind on a made-up batch. That compiles a run's kernels side by side, where met one at a time
they would take most of a cold start."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtrain.engine.autotune import why_not_compute
from qtrain.engine.placement import device_of
from qtrain.engine.report import Report
from qtrain.engine.trial import same_dropout
from qtrain.fused.causal_lm import visit_layers
from qtrain.fused.leaf import hidden_of, with_hidden
from qtrain.fused.mix import EXACT, INT8
from qtrain.fused.state import LayerState, ModelState, layer_state
from qtrain.fused.stock import unseen_by_users_hooks
from qtrain.layers.experts.share import alone
from qtrain_kernels.runtime import compiling_only, uses_triton

_DOCUMENT_TOKENS = 255  # short, so attention costs little, and not round, so cuDNN plans nothing


def warm_up(state: ModelState, rows: int, length: int) -> None:
    """Take each kind of layer forward and back without running its kernels."""
    device, mixes = state.model.device, [EXACT, INT8] if state.compute == "auto" else [state.mix]

    def both_ways(layer: Any, call: Callable[..., Any], hidden: Tensor) -> Any:
        for mix in mixes * 2:  # only a second pass decodes weights straight to codes
            if not why_not_compute(mix.mode, device):
                out = hidden_of(output := call(hidden, mix))
                with torch.autocast(device.type, enabled=False):
                    torch.autograd.grad(out, hidden, torch.zeros_like(out))
        return output

    try_each_kind(state, rows, length, both_ways, as_planned=True)


def try_each_kind(state: ModelState, rows: int, length: int, work: Callable[..., Any], as_planned: bool) -> None:
    """`work(layer, call, hidden)` returns an output of `call(hidden, mix)`, whose values on a GPU are garbage.

    Unless `as_planned`, each row is one document, and nothing is recomputed.
    Every rank must call this, with any sharded root gathered.
    """
    device, outputs = device_of(state.model), dict[int | None, Any]()

    def around_layer(layer: Any, call: Callable[..., Any], hidden: Tensor) -> Any:
        if (kind := state.kind_of(layer)) not in outputs:
            own = layer_state(layer)  # whose outliers must not come from garbage
            scratch = LayerState(own.leaves, own.is_llama, own.index, own.recomputation if as_planned else None)
            with torch.enable_grad():
                outputs[kind] = with_hidden(
                    hidden[:0], work(layer, partial(call, state=scratch), hidden.detach().requires_grad_())
                )
        return with_hidden(hidden, outputs[kind])

    positions = (torch.arange(length, device=device) % _DOCUMENT_TOKENS).repeat(rows, 1)
    is_packed = as_planned and length > _DOCUMENT_TOKENS and Report.of(state).packs
    given = {"input_ids": torch.zeros_like(positions), "position_ids": positions if is_packed else None}
    with (
        compiling_only() if uses_triton(device) else contextlib.nullcontext(),
        torch.autograd.set_multithreading_enabled(False),
        same_dropout(device),
        alone(),
    ):
        unseen_by_users_hooks(state.model, partial(visit_layers, state, around_layer, **given))
