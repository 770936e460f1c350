"""Times 8-bit matmuls against exact ones, on the user's own model and card."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtrain.engine.trial import gradients, same_dropout
from qtrain.fused.experts import Experts
from qtrain.fused.leaf import Leaf, Scope
from qtrain.fused.linears import GatedMlp, Linear
from qtrain.fused.mix import EXACT, INT8, Mix
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import LayerState, layer_state
from qtrain.layers.experts.stacks import projection_shape
from qtrain.model_parts import unwrapped
from qtrain_kernels.runtime import uses_triton

_MOST_TIMED_TOKENS = 8192


def int8_speedup(run: Pass, tokens: int) -> float:
    """Of the first layer's experts if they have many rows, or else its MLP, or else its widest linear. Forward and
    back, launched as the steps will be: short ones wait on Python unless replayed."""
    model, layer, tokens = run.state.model, run.state.parts.layers[0], min(tokens, _MOST_TIMED_TOKENS)
    if not (model.device.type == "cuda" and uses_triton(model.device)):
        return 0.0
    from triton.testing import do_bench, do_bench_cudagraph

    own, bench = layer_state(layer), do_bench_cudagraph if run.is_graphed else do_bench
    state = LayerState(own.leaves)
    leaves: dict[Any, Any] = Scope.of(run, state, layer).leaves
    ranks = {module: rank for module, leaf in leaves.items() if (rank := _worth_timing(module, leaf, tokens))}
    if not ranks:
        return 0.0
    module = max(ranks, key=ranks.__getitem__)
    with same_dropout(model.device):
        x, *routes = _random_inputs(module, leaves[module], tokens, model)

        def both_ways(mix: Mix) -> None:
            with Scope.of(run, state, layer, mix).entered():
                out = module(rows := x.detach().requires_grad_(), *routes)
            gradients(out, [rows], out.detach())

        exact, rounded = (bench(partial(both_ways, mix), rep=10, return_mode="median") for mix in (EXACT, INT8))
    return exact / rounded


def _worth_timing(module: Any, leaf: Leaf, tokens: int) -> tuple[int, int] | None:
    if not isinstance(leaf, Experts | GatedMlp | Linear) or leaf.why_not(module):
        return None
    if isinstance(leaf, Experts):
        return (2, 0) if leaf.has_many_rows(tokens) else None
    return (1, 0) if isinstance(leaf, GatedMlp) else (0, module.out_features)


def _random_inputs(module: Any, leaf: Leaf, tokens: int, model: Any) -> list[Tensor]:
    normal = partial(torch.randn, dtype=model.dtype, device=model.device)
    if isinstance(leaf, Experts):
        weights, choices = normal(tokens, leaf.count).topk(leaf.choices)
        return [normal(tokens, projection_shape(unwrapped(module), "down_proj")[1]), choices, weights]
    first = module.get_submodule(leaf.linears[0]) if isinstance(leaf, GatedMlp) else module
    return [normal(1, tokens, first.in_features)]
