"""The decoder layer that Llama, Mistral, Qwen2 and Qwen3 share, on fused operations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.fused.leaves import LayerCall, run_linears, run_mlp, run_norm
from qtrain.fused.state import QUANT_DTYPES, LayerState, layer_state
from qtrain.fused.swap import Forward
from qtrain.layers.deferred import ATTENTION, Deferred
from qtrain.layers.frozen import compute_dtype_of
from qtrain.ops.attention_memo import AttentionMemo
from qtrain.ops.recompute import Recomputed
from qtrain.ops.rope import SplitAndRotate

Attend = Callable[..., Tensor]  # from q, k, v, `scale`, `window` and `memo`


def decoder_layer_forward(
    layer: Any,
    stock_forward: Forward,
    *args: Any,
    attend: Attend | None = None,
    compute: str = "exact",
    may_fuse: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Having checked a call, the backbone passes `attend` for whole sequences, or with a cache `may_fuse`. Any other
    caller gets the stock layer."""
    state = layer_state(layer)
    state.matmuls.clear()
    if may_fuse:
        attend = _attend_to_cache(layer, args, kwargs)
    if attend is None:
        return stock_forward(*args, **kwargs)
    (hidden,) = args
    return run_layer(layer, state, hidden, kwargs["position_embeddings"], attend, compute)


def run_layer(
    layer: Any, state: LayerState, hidden: Tensor, rotation: tuple[Tensor, Tensor], attend: Attend, compute: str
) -> Tensor:
    # Evaluation stays exact: it should measure the model that will be served.
    call = LayerCall(state, QUANT_DTYPES[compute] if layer.training or torch.is_grad_enabled() else None)
    attention, mlp = partial(_attention, layer, call, attend, *rotation), partial(second_half, layer, call)
    if state.recomputation and layer.training and torch.is_grad_enabled():
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        if trained or hidden.requires_grad:
            return Recomputed.apply(attention, mlp, state.recomputation, hidden, *trained)
    return torch.add(*mlp(*attention(hidden)))


def second_half(
    layer: Any, call: LayerCall, hidden: Tensor, addend: Tensor | None = None, backward_only: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `hidden + addend` and what the MLP adds to it."""
    out, hidden = run_mlp(call, layer.mlp, layer.post_attention_layernorm, hidden, addend, backward_only)
    return hidden, out


def window_of(layer: Any) -> int | None:
    """Qwen sets a sliding window layer by layer, Mistral for the whole model."""
    block = layer.self_attn
    if (name := type(block).__name__) == "MistralAttention":
        return block.config.sliding_window
    return block.sliding_window if name.startswith("Qwen") else None


def _attention(
    layer: Any,
    call: LayerCall,
    attend: Attend,
    cos: Tensor,
    sin: Tensor,
    hidden: Tensor,
    memo: AttentionMemo | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `hidden` and what the layer's first half adds to it."""
    block = layer.self_attn
    qkv, hidden = run_linears(call, "qkv", [block.q_proj, block.k_proj, block.v_proj], hidden, layer.input_layernorm)
    qkv = qkv.unflatten(-1, (-1, block.head_dim))
    kv_heads = qkv.shape[2] // (block.num_key_value_groups + 2)
    heads = [kv_heads * block.num_key_value_groups, kv_heads, kv_heads]
    if type(block).__name__ == "Qwen3Attention":
        q, k, v = qkv.split(heads, dim=2)
        q, k = run_norm(block.q_norm, q).to(v.dtype), run_norm(block.k_norm, k).to(v.dtype)
        qkv = torch.cat([q, k, v], dim=2)
    q, k, v = SplitAndRotate.apply(qkv, heads, cos, sin)
    del qkv

    out = attend(q, k, v, scale=block.scaling, window=window_of(layer), memo=memo)
    return hidden, run_linears(call, "o", [block.o_proj], out.flatten(2))[0]


def _attend_to_cache(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Attend | None:
    """Given the stock backbone's call of a layer. None unless it is generation's step of one token."""
    cache, block = kwargs.get("cache", kwargs.get("past_key_values")), layer.self_attn  # its name differs by release
    if cache is None or args[0].shape[1] != 1 or layer.training or torch.is_grad_enabled():
        return None
    is_cast = compute_dtype_of(args[0]) != args[0].dtype  # the prompt left keys of another dtype in the cache
    if is_cast or block.config._attn_implementation not in ("sdpa", ATTENTION):  # others' masks differ
        return None
    return partial(_cached_attention, cache, block.layer_idx, kwargs.get("attention_mask"), kwargs.get("position_ids"))


def _cached_attention(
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
