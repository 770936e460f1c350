"""For backward passes that run kernels, which autograd cannot differentiate."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from qtrain.errors import QtrainError


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable` mostly raises nothing, and a penalty on the gradient then counts as a constant."""

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise QtrainError(
                "qtrain's kernels have no second derivatives, so create_graph=True cannot work. To go backward twice, "
                "pass retain_graph=True"
            )
        return backward(ctx, *grads)

    return checked
