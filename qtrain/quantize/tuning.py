"""Tunes a quantized block's sign vectors, as real numbers, so that its output comes nearer the dense model's."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtrain.checkpoints.skeleton import out_by_in
from qtrain.quantize.blockwise import BlockCall, Window

_LEARNING_RATE = 3e-3
_CHECKED_EVERY = 8  # so many windows hold one that only judges


def tune_signs(
    call: BlockCall, layers: dict[str, nn.Module], inputs: Sequence[Window], targets: Sequence[Window], epochs: int
) -> dict[str, Tensor]:
    """Return what to multiply each layer's SU and SV by. Tuning stops at the first epoch that does not help."""
    gains = {
        f"{name}.{vector}": torch.ones(width, device=call.device, requires_grad=True)
        for name, layer in layers.items()
        for vector, width in zip(("SV", "SU"), out_by_in(layer, layer.get_parameter("weight")).shape, strict=True)
    }
    pairs = list(zip(inputs, targets, strict=True))
    judged, trained = pairs[::_CHECKED_EVERY], [pair for index, pair in enumerate(pairs) if index % _CHECKED_EVERY]
    optimizer = torch.optim.Adam(gains.values(), _LEARNING_RATE)

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(_scale_input, gains[f"{name}.SU"])))
            hooks.enter_context(layer.register_forward_hook(partial(_scale_output, gains[f"{name}.SV"])))

        def judge() -> tuple[float, dict[str, Tensor]]:
            error = sum(_error(call, *pair).item() for pair in judged)
            return error, {name: gain.detach().clone() for name, gain in gains.items()}

        least, best = judge()
        for _ in range(epochs):
            for pair in trained:
                with torch.enable_grad():
                    _error(call, *pair).backward()
                optimizer.step()
                optimizer.zero_grad()
            error, latest = judge()
            if not error < least:
                break
            least, best = error, latest
    return best


def _error(call: BlockCall, window: Window, target: Window) -> Tensor:
    """Relative to each token's own size, as the next norm will see it: a few tokens are a thousand times the rest."""
    wanted = target.hidden.to(call.device, torch.float32)
    return ((call(window) - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-30)).sum()


def _scale_input(gain: Tensor, _: nn.Module, args: tuple[Any, ...]) -> Tensor:
    return (args[0] * gain).to(args[0].dtype)


def _scale_output(gain: Tensor, layer: Any, _: Any, out: Tensor) -> Tensor:
    return (out * gain if layer.bias is None else (out - layer.bias) * gain + layer.bias).to(out.dtype)
