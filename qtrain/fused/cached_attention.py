"""Attention from one new token to a transformers cache, so that generation's steps can run on the fused layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.layers.deferred import ATTENTION, Deferred
from qtrain.layers.frozen import compute_dtype_of


def attend_to_cache(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Tensor] | None:
    """Given the stock backbone's call of a layer. None unless it is such a step."""
    cache, block = kwargs.get("cache", kwargs.get("past_key_values")), layer.self_attn  # its name differs by release
    if cache is None or args[0].shape[1] != 1 or layer.training or torch.is_grad_enabled():
        return None
    is_cast = compute_dtype_of(args[0]) != args[0].dtype  # the prompt left keys of another dtype in the cache
    if is_cast or block.config._attn_implementation not in ("sdpa", ATTENTION):  # others' masks differ
        return None
    return partial(_attend, cache, block.layer_idx, kwargs.get("attention_mask"), kwargs.get("position_ids"))


def _attend(
    cache: Any,
    index: int,
    mask: Tensor | None,
    positions: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    **_: Any,
) -> Tensor:
    """The mask holds any window. The queries that share a head of keys pass for its tokens, so no key is repeated."""
    keys, values = cache.update(k.transpose(1, 2), v.transpose(1, 2), index)
    if isinstance(keys, Deferred):
        return keys.attend(q.transpose(1, 2), mask, positions, scale)
    grouped = q.view(len(q), k.shape[2], -1, q.shape[3])
    return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(q.shape)
