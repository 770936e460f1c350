"""Makes a layer choose the experts that it chose before, for comparing gradients under several mixes.

Rounding sends a token whose scores nearly tie to another expert. That is as good a choice, but its gradient is another
expert's, and would count as error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SameRouting(TorchFunctionMode):
    """For one run of a layer. Its `topk` calls add their choices to `known`, or repeat those that are there."""

    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self._known, self._count = known, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or result.indices.ndim < 2:  # outliers are chosen from a vector
            return result
        if self._count == len(self._known):
            self._known.append(result.indices)
        indices, self._count = self._known[self._count], self._count + 1
        scores, axis = args[0] if args else kwargs["input"], args[2] if args[2:] else kwargs.get("dim", -1)
        return type(result)((scores.gather(axis, indices), indices))
