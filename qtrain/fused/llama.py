"""The decoder layer that Llama, Mistral, Qwen2 and Qwen3 share, run whole. That is faster than its leaves one by one:
norms write codes and add the residual, and Python has less to do.

With a hook or an unfused adapter in it, it runs leaf by leaf like any other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.fused.leaf import Scope
from qtrain.fused.stock import Unknown, has_hooks, library_class
from qtrain.layers.deferred import ATTENTION, Deferred
from qtrain.layers.frozen import compute_dtype_of
from qtrain.ops.linear import lora_linear
from qtrain.ops.mlp import gated_mlp
from qtrain.ops.recompute import in_tiles, needs_tiles
from qtrain.ops.rope import SplitAndRotate

Attend = Callable[..., Tensor]  # from q, k, v, `scale` and `window`

LAYERS = tuple(f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3"))


def is_plain(layer: Any, leaves: dict[Any, Any], count: int) -> bool:
    """Whether nothing would miss the calls of its modules. It has had `count` leaves."""
    if len(leaves) != count or library_class(layer) is Unknown:
        return False
    return not any(has_hooks(module) or leaf.why_not(module) for module, leaf in leaves.items())


def attention_if_plain(scope: Scope, layer: Any, hidden: Tensor, kwargs: dict[str, Any]) -> Attend | None:
    """None unless this call of the layer may run whole."""
    run = scope.run
    if not run.knows_attention or any(table.requires_grad for table in kwargs["position_embeddings"]):
        return None
    attend = run.attend if run.takes_attention else _attend_to_cache(layer, hidden, kwargs)
    return attend if attend and is_plain(layer, scope.leaves, len(scope.state.leaves)) else None


def run_layer(scope: Scope, layer: Any, hidden: Tensor, rotation: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
    leaves: Any = scope.state.leaves
    modules, block, mlp = scope.modules, layer.self_attn, layer.mlp

    def norm(path: str) -> Any:
        return leaves[path].operation(modules[path])

    linears = scope.read("self_attn.q_proj", [block.q_proj, block.k_proj, block.v_proj], hidden)
    qkv, hidden = lora_linear(hidden, *linears, norm("input_layernorm"))
    qkv = qkv.unflatten(-1, (-1, block.head_dim))
    kv_heads = qkv.shape[2] // (block.num_key_value_groups + 2)
    heads = [kv_heads * block.num_key_value_groups, kv_heads, kv_heads]
    if "self_attn.q_norm" in leaves:
        q, k, v = qkv.split(heads, dim=2)
        qkv = torch.cat([norm("self_attn.q_norm")(q, v.dtype), norm("self_attn.k_norm")(k, v.dtype), v], dim=2)
        del q, k, v
    qkv = SplitAndRotate.apply(qkv, heads, *rotation)
    out = attend(*qkv, scale=block.scaling, window=_window_of(block)).flatten(2)
    del qkv
    out, _ = lora_linear(out, *scope.read("self_attn.o_proj", [block.o_proj], out))

    def second_half(x: Tensor, addend: Tensor | None = None) -> Tensor:
        gate_up = scope.read("mlp.gate_proj", [mlp.gate_proj, mlp.up_proj], x)
        groups = gate_up, scope.read("mlp.down_proj", [mlp.down_proj], x)
        return torch.add(*gated_mlp(x, *groups, norm("post_attention_layernorm"), addend, leaves["mlp"].activation))

    if not needs_tiles(hidden):
        return second_half(hidden, out)
    hidden = hidden + out
    del out
    return in_tiles(second_half, hidden, list(mlp.parameters()))


def _window_of(block: Any) -> int | None:
    """Qwen sets a sliding window layer by layer, Mistral for the whole model."""
    if type(block).__name__ == "MistralAttention":
        return block.config.sliding_window
    return vars(block).get("sliding_window")


def _attend_to_cache(layer: Any, hidden: Tensor, kwargs: dict[str, Any]) -> Attend | None:
    """Given the stock backbone's call of a layer. None unless it is generation's step of one token."""
    cache, block = kwargs.get("cache", kwargs.get("past_key_values")), layer.self_attn  # its name differs by release
    if cache is None or hidden.shape[1] != 1 or layer.training or torch.is_grad_enabled():
        return None
    is_cast = compute_dtype_of(hidden) != hidden.dtype  # the prompt left keys of another dtype in the cache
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
