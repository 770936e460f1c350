"""Compiles a run's kernels side by side. Met one at a time, they would take most of a cold start."""

from functools import partial

import torch

from qtrain.distributed.units import with_unsharded
from qtrain.engine.autotune import why_not_compute
from qtrain.fused.llama import run_layer
from qtrain.fused.state import LayerState, ModelState, layer_state
from qtrain.ops.attention import attend
from qtrain.ops.documents import Documents
from qtrain_kernels.runtime import compiling_only

_DOCUMENT_TOKENS = 255  # short, so attention costs little, and not round, so cuDNN plans nothing


def warm_up(state: ModelState, rows: int, length: int) -> None:
    """Take one layer forward and back without running its kernels."""
    model, layer = state.model, state.model.model.layers[0]
    computes = [state.compute] if state.compute else ["exact", "int8"]
    positions = (torch.arange(length, device=model.device) % _DOCUMENT_TOKENS).repeat(rows, 1)
    with torch.no_grad():
        hidden = model.model.embed_tokens(torch.zeros_like(positions)).detach().requires_grad_()
    documents = Documents.find(rows, length, positions, None)
    assert documents is not None
    rotation = model.model.rotary_emb(hidden, position_ids=positions)
    scratch = LayerState(layer_state(layer).recomputation)  # since its outliers will be garbage

    def both_ways() -> None:
        with compiling_only(), torch.autograd.set_multithreading_enabled(False):
            for compute in computes * 2:  # only a second pass decodes weights straight to codes
                if not why_not_compute(compute, model.device):
                    out = run_layer(layer, scratch, hidden, rotation, partial(attend, documents=documents), compute)
                    with torch.autocast(model.device.type, enabled=False):
                        torch.autograd.grad(out, hidden, torch.zeros_like(out))

    with_unsharded(layer, hidden, both_ways)
