"""Attention from several new tokens at once. One layer's codes are decoded, which so many queries repay."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.kv.tokens import Tokens
from qtrain_kernels.kv.attention import restore
from qtrain_kernels.kv.decode import decode

_QUERIES_AT_ONCE = 256  # bounds the mask


def attend_in_chunks(
    queries: Tensor, tokens: Tokens, mask: Tensor | None, scale: float, window: int, exact_from: int
) -> Tensor:
    """A query sees the exact copies of its own window and of the tokens from `exact_from` on, as far as they are held.

    The queries are the last of `tokens`. Return `[B, Hq, Tq, D]`.
    """
    (keys, values, rotation), exact = tokens.coded(), tokens.exact
    decoded = [
        restore(decode(coded, queries.dtype, turning), held[:, :, :1], exact.first)
        for coded, turning, held in [(keys, rotation, exact.keys), (values, None, exact.values)]
    ]
    start, oldest = tokens.length - queries.shape[2], tokens.length - tokens.recent
    places = torch.arange(tokens.length, device=queries.device)
    boundaries = (torch.arange(tokens.length) - min(window, tokens.length) + 1).clamp(max=exact_from).clamp(min=oldest)

    outs = []
    for first in range(start, tokens.length, _QUERIES_AT_ONCE):
        end = min(first + _QUERIES_AT_ONCE, tokens.length)
        own = slice(first - start, end - start)
        coded_end, exact_start = int(boundaries[end - 1]), int(boundaries[first])
        is_seen = (places <= places[first:end, None])[None, None] if mask is None else mask[:, :, own]
        is_coded = places < boundaries[first:end, None].to(places.device)
        seen = torch.cat([(is_seen & is_coded)[..., :coded_end], (is_seen & ~is_coded)[..., exact_start:end]], dim=3)
        k, v = (
            torch.cat([whole[:, :, :coded_end], held[:, :, 1 + exact_start - oldest : 1 + end - oldest]], dim=2)
            for whole, held in zip(decoded, exact, strict=False)
        )
        outs.append(_grouped_attention(queries[:, :, own], k, v, seen, scale))
    return torch.cat(outs, dim=2)


def _grouped_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """With a mask, `enable_gqa` would build every score. So the heads that share keys pass for more tokens."""
    group = queries.shape[1] // keys.shape[1]
    grouped = queries.unflatten(1, (-1, group)).flatten(2, 3)
    out = F.scaled_dot_product_attention(grouped, keys, values, mask.repeat(1, 1, group, 1), scale=scale)
    return out.reshape(queries.shape)
