"""Decides which of a batch's tokens are computed once for several documents."""

from typing import Any

import torch
from torch import Tensor, nn

from qtrain.fused.model_pass import Pass
from qtrain.layers.streams import is_capturing
from qtrain.ops.prefixes import find_originals, is_original

_LEAST_SHARED = 0.1  # of the tokens; fewer might not make up for copying keys and values
_CALLS_UNREAD = 63
_RATES = ("drop", "jitter")  # in the names of settings
_rates_by_class: dict[type, list[str]] = {nn.Dropout: ["p"]}


def may_share(run: Pass) -> bool:
    """Ask once for each call."""
    state, ids = run.state, run.ids
    if not (state.fusion.shares_prefixes and run.documents and len(run.documents.sizes()) > 1):
        return False
    if ids is None or ids.shape != run.shape or is_capturing(ids.device):
        return False
    if run.shape[1] < 2:  # as in a rollout's step, whose tokens have pasts that the call does not show
        return False
    if _would_stall(run) and state.calls_unread:
        state.calls_unread -= 1
        return False
    return True


def originals_in(run: Pass, positions: Tensor, tokens: Tensor, sizes: list[int]) -> Tensor | None:
    """Among those tokens of the flattened batch, which make documents of those sizes. None if none is to be shared."""
    assert run.ids is not None
    traits = torch.cat([run.ids.reshape(1, -1).to(positions.device), positions.reshape(-1, run.ids.numel())])
    originals = find_originals(traits.cpu().T[tokens], sizes)
    is_worthwhile = is_original(originals).sum() <= (1 - _LEAST_SHARED) * len(tokens)
    if is_worthwhile and ((run.setup and run.setup.draws_nothing) or not is_random(run.state.parts.decoder)):
        return originals
    if _would_stall(run):
        run.state.calls_unread = _CALLS_UNREAD
    return None


def _would_stall(run: Pass) -> bool:
    """Reading the ids waits for the GPU. A call with padding or packed documents has done that already."""
    assert run.ids is not None and run.documents
    return run.ids.device.type != "cpu" and run.padding_mask is None and run.documents.cu_seqlens is None


def is_random(decoder: nn.Module) -> bool:
    """Whether dropout, or a router's jitter, would give a token's copies other values."""
    modules: list[Any] = [decoder]
    for module in modules:  # through `_modules`, since the GPU is waiting
        if module.training and _has_a_rate(module):
            return True
        modules += [child for child in module._modules.values() if child is not None]
    return decoder.training and _has_a_rate(decoder.config)


def _has_a_rate(holder: object) -> bool:
    settings = vars(holder)
    if (names := _rates_by_class.get(type(holder))) is None:
        names = _rates_by_class[type(holder)] = [name for name in settings if any(word in name for word in _RATES)]
    return any(type(rate := settings.get(name, 0)) in (float, int) and rate > 0 for name in names)
