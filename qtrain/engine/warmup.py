"""Compiles a run's kernels side by side. Met one at a time, they would take most of a cold start."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from qtrain.distributed.units import with_unsharded
from qtrain.fused.state import policy_of, why_not_compute
from qtrain.layers.matmul.eight_bit import OutlierState
from qtrain.ops.attention import attend
from qtrain.ops.documents import Documents
from qtrain_kernels.runtime import compiling_only

_DOCUMENT_TOKENS = 255  # short, so attention costs little, and not round, so cuDNN plans nothing


def warm_up(model: Any, rows: int, length: int) -> None:
    """Take one layer forward and back without running its kernels, and forget what it made of their results."""
    layer, wanted = model.model.layers[0], policy_of(model).compute
    computes = ["exact", "int8"] if wanted == "auto" else [wanted]
    positions = (torch.arange(length, device=model.device) % _DOCUMENT_TOKENS).repeat(rows, 1)
    with torch.no_grad():
        hidden = model.model.embed_tokens(torch.zeros_like(positions)).detach().requires_grad_()
    documents = Documents.find(rows, length, positions, None)
    assert documents is not None
    arguments = {
        "position_embeddings": model.model.rotary_emb(hidden, position_ids=positions),
        "attend": partial(attend, documents=documents),
    }

    def both_ways() -> None:
        with compiling_only(model.device), torch.autograd.set_multithreading_enabled(False):
            for compute in computes * 2:  # only a second pass decodes weights straight to codes
                if not why_not_compute(compute, model.device):
                    policy.compute = compute
                    out = layer.forward(hidden, **arguments)
                    with torch.autocast(model.device.type, enabled=False):
                        torch.autograd.grad(out, hidden, torch.zeros_like(out))

    policy = policy_of(layer)
    settled, policy.calibrations = (policy.compute, policy.calibrations), defaultdict(OutlierState)
    try:
        with_unsharded(layer, hidden, both_ways)
    finally:
        policy.compute, policy.calibrations = settled
