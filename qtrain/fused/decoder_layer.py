"""The decoder layer that Llama, Mistral, Qwen2 and Qwen3 share, on fused operations."""

from typing import Any

from torch import Tensor

from qtrain.fused.attention import Rotate, attend
from qtrain.fused.documents import Documents
from qtrain.fused.members import has_hooks
from qtrain.fused.norm import add_and_norm
from qtrain.fused.projection import project
from qtrain.fused.swap import Forward


def decoder_layer_forward(
    layer: Any, stock_forward: Forward, *args: Any, documents: Documents | None = None, **kwargs: Any
) -> Tensor:
    """Only the fused backbone passes `documents`. Any other caller, such as `generate`, gets the stock layer."""
    if documents is None:
        return stock_forward(*args, **kwargs)

    (hidden,) = args
    normed, hidden = add_and_norm(layer.input_layernorm, hidden)
    attended = _attention(layer.self_attn, normed, documents, *kwargs["position_embeddings"])
    normed, hidden = add_and_norm(layer.post_attention_layernorm, hidden, attended)
    return hidden + _mlp(layer.mlp, normed)


def _mlp(block: Any, x: Tensor) -> Tensor:
    if has_hooks(block):
        return block(x)
    return project(project(x, [block.gate_proj, block.up_proj]), [block.down_proj], gated=True)


def _attention(block: Any, x: Tensor, documents: Documents, cos: Tensor, sin: Tensor) -> Tensor:
    config = block.config
    heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
    qkv = project(x, [block.q_proj, block.k_proj, block.v_proj])
    q, k, v = qkv.unflatten(-1, (-1, block.head_dim)).split(heads, dim=2)
    if hasattr(block, "q_norm"):  # Qwen3
        q, k = add_and_norm(block.q_norm, q)[0].to(v.dtype), add_and_norm(block.k_norm, k)[0].to(v.dtype)

    # Qwen sets a window layer by layer, Mistral for the whole model.
    window = config.sliding_window if config.model_type == "mistral" else getattr(block, "sliding_window", None)
    # A view of v would keep the unrotated q and k alive until the backward pass.
    out = attend(Rotate.apply(q, cos, sin), Rotate.apply(k, cos, sin), v.contiguous(), documents, block.scaling, window)
    return project(out.flatten(2), [block.o_proj])
