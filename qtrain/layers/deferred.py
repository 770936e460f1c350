"""How a cache that never builds its keys meets attention, in transformers' layers and in the fused ones alike.

A transformers cache is given keys after RoPE and no positions, and must return every key. This one returns a function,
which attention calls with the queries, mask and positions. That undoes RoPE, codes the new tokens and attends.
"""

from collections.abc import Callable
from typing import NoReturn

from torch import Tensor

from qtrain.errors import QtrainError

ATTENTION = "qtrain_sdpa"  # the implementation that knows `Deferred`, and is otherwise transformers' "sdpa"


class Deferred:
    """What such a cache's `update` returns for both keys and values.

    `attend(queries [B, Hq, Tq, D], mask, position_ids, scale)` stores the new tokens, and returns `[B, Tq, Hq, D]`.
    """

    def __init__(self, attend: Callable[[Tensor, Tensor | None, Tensor | None, float], Tensor]) -> None:
        self.attend = attend

    def __getattr__(self, name: str) -> NoReturn:
        raise QtrainError(
            "this model reads the cached keys itself, which a CodebookCache does not build. Give CodebookCache.load "
            "the very model that will use the cache, and do not change its attention implementation afterwards"
        )
