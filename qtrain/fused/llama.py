"""The decoder layer that Llama, Mistral, Qwen2 and Qwen3 share, on fused operations."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from qtrain.fused.cached_attention import attend_to_cache
from qtrain.fused.eight_bit import project_in_8_bits
from qtrain.fused.lora_modules import base_of, multiplies_alone, why_not_fused
from qtrain.fused.state import QUANT_DTYPES, policy_of
from qtrain.fused.stock import family_of, plain_class
from qtrain.fused.swap import Forward
from qtrain.layers.backends import SHARED
from qtrain.layers.linear import backend_of
from qtrain.ops.attention import SplitAndRotate
from qtrain.ops.attention_memo import AttentionMemo
from qtrain.ops.linear import project
from qtrain.ops.recompute import Recomputed
from qtrain.ops.rms_norm import add_and_norm

Attend = Callable[..., Tensor]  # from q, k, v, `scale`, `window` and `memo`


def decoder_layer_forward(
    layer: Any, stock_forward: Forward, *args: Any, attend: Attend | None = None, may_fuse: bool = False, **kwargs: Any
) -> Tensor:
    """Having checked a call, the backbone passes `attend` for whole sequences, or with a cache `may_fuse`. Any other
    caller gets the stock layer."""
    if may_fuse:
        attend = attend_to_cache(layer, args, kwargs)
    if attend is None:
        return stock_forward(*args, **kwargs)

    (hidden,), policy = args, policy_of(layer)
    cos, sin = kwargs["position_embeddings"]
    attention = partial(_attention, layer, attend, cos, sin)
    if policy.recomputation and layer.training and torch.is_grad_enabled():
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        if trained or hidden.requires_grad:
            return Recomputed.apply(attention, partial(mlp, layer), policy.recomputation, hidden, *trained)
    return torch.add(*mlp(layer, *attention(hidden)))


def mlp(layer: Any, hidden: Tensor, addend: Tensor | None = None, backward_only: bool = False) -> tuple[Tensor, Tensor]:
    """Return `hidden + addend` and what the layer's second half adds to it."""
    block, norm = layer.mlp, layer.post_attention_layernorm
    if not is_plain_mlp(block):
        normed, hidden = add_and_norm(norm, hidden, addend)
        return hidden, block(normed)
    groups = {"gate_up": [block.gate_proj, block.up_proj], "down": [block.down_proj]}
    out, hidden = _project(layer, groups, hidden, norm, addend, backward_only)
    return hidden, out


def is_plain_mlp(block: Any) -> bool:
    if not family_of(block, "MLP") or not isinstance(activation := block.act_fn, nn.Module):
        return False
    return plain_class(activation) in (SiLUActivation, nn.SiLU)


def window_of(layer: Any) -> int | None:
    """Qwen sets a sliding window layer by layer, Mistral for the whole model."""
    block = layer.self_attn
    if (name := type(block).__name__) == "MistralAttention":
        return block.config.sliding_window
    return block.sliding_window if name.startswith("Qwen") else None


def _attention(
    layer: Any, attend: Attend, cos: Tensor, sin: Tensor, hidden: Tensor, memo: AttentionMemo | None = None
) -> tuple[Tensor, Tensor]:
    """Return `hidden` and what the layer's first half adds to it."""
    block = layer.self_attn
    qkv, hidden = _project(layer, {"qkv": [block.q_proj, block.k_proj, block.v_proj]}, hidden, layer.input_layernorm)
    qkv = qkv.unflatten(-1, (-1, block.head_dim))
    kv_heads = qkv.shape[2] // (block.num_key_value_groups + 2)
    heads = [kv_heads * block.num_key_value_groups, kv_heads, kv_heads]
    if type(block).__name__ == "Qwen3Attention":
        q, k, v = qkv.split(heads, dim=2)
        q, k = add_and_norm(block.q_norm, q)[0].to(v.dtype), add_and_norm(block.k_norm, k)[0].to(v.dtype)
        qkv = torch.cat([q, k, v], dim=2)
    q, k, v = SplitAndRotate.apply(qkv, heads, cos, sin)
    del qkv

    out = attend(q, k, v, scale=block.scaling, window=window_of(layer), memo=memo)
    return hidden, _project(layer, {"o": [block.o_proj]}, out.flatten(2))[0]


def _project(
    layer: nn.Module,
    groups: dict[str, list[nn.Module]],
    x: Tensor,
    norm: nn.Module | None = None,
    addend: Tensor | None = None,
    backward_only: bool = False,
) -> tuple[Tensor, Tensor]:
    """One group, or two with SwiGLU between, after an optional `add_and_norm`. Return the output and the residual."""
    policy = policy_of(layer)
    # Evaluation stays exact: it should measure the model that will be served.
    codes = QUANT_DTYPES[policy.compute] if layer.training or torch.is_grad_enabled() else None
    linears = [linear for group in groups.values() for linear in group]
    if codes and not any(why_not_fused(linear) or multiplies_alone(linear) for linear in linears):
        calibrated = [(group, policy.calibrations[name]) for name, group in groups.items()]
        return project_in_8_bits(x, calibrated, codes, norm, addend, backward_only)

    if codes and (own := {backend_of(base_of(linear)).name for linear in linears}.difference(SHARED)):
        warnings.warn(f"Layers on the back end {min(own)}, and those beside them, ignore `compute`.", stacklevel=1)
    out, residual = (x, x) if norm is None else add_and_norm(norm, x, addend, spare_columns=True)
    first, *rest = groups.values()
    out = project(out, first, codes=codes)
    return project(out, rest[0], gated=True, backward_only=backward_only, codes=codes) if rest else out, residual
