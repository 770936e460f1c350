"""What a block's linear layers are given: which of them share an input, and that input's Hessian."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.quantize.blockwise import BlockCall, Reached, Window

DAMPING = 0.01


def input_groups(call: BlockCall, layers: dict[str, nn.Module], window: Window) -> list[list[str]]:
    """The layers' names, grouped by the tensor that they read, in the order in which the block reaches them."""
    groups: dict[Tensor, list[str]] = {}

    def note(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        groups.setdefault([*args, *kwargs.values()][0], []).append(name)

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(note, name), with_kwargs=True))
        call(window)
    for name in layers:
        if (count := sum(group.count(name) for group in groups.values())) != 1:
            raise QtrainError(f"{name} runs {count} times in its block, not once; name it in keep_dense")
    return list(groups.values())


def require_enough_tokens(windows: Tensor, inputs_by_layer: dict[str, int]) -> None:
    layer, inputs = max(inputs_by_layer.items(), key=lambda item: item[1], default=("", 0))
    if windows.numel() < inputs:
        raise QtrainError(
            f"{layer} has {inputs} inputs, which {windows.numel()} tokens of calibration cannot all measure; "
            "give more text, or raise windows or max_length"
        )


def hessian_at(call: BlockCall, layer: nn.Module, windows: Sequence[Window]) -> Tensor:
    """The mean of `outer(x, x)` over the layer's inputs, in float32."""
    total: Tensor | None = None

    def add(_: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal total
        x = args[0].flatten(0, -2).float()
        total = x.new_zeros(x.shape[1], x.shape[1]) if total is None else total
        total.addmm_(x.T, x, alpha=1 / (len(x) * len(windows)))
        raise Reached

    with layer.register_forward_pre_hook(add):
        for window in windows:
            with contextlib.suppress(Reached):
                call(window)
    assert total is not None
    require_finite(total)
    return total


def require_finite(hessian: Tensor) -> None:
    if not hessian.diagonal().isfinite().all():
        raise QtrainError("its inputs hold NaN or infinity; if the checkpoint is sound, use dtype bfloat16 or float32")


def damped(hessian: Tensor, damping: float = DAMPING) -> Tensor:
    """A copy that can be inverted: that share of the diagonal's mean is added to the diagonal."""
    copy = hessian.clone(memory_format=torch.contiguous_format)
    copy.diagonal().add_((damping * hessian.diagonal().mean()).clamp(min=torch.finfo(hessian.dtype).tiny))
    return copy
