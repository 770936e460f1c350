"""Estimates the bytes that a fused training pass holds, from the model's sizes alone."""

from dataclasses import dataclass
from typing import Any, Self

from qtrain.distributed.units import held_bytes
from qtrain.fused.loss import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from qtrain.fused.members import base_of
from qtrain.fused.policy import policy_of
from qtrain.layers.linear import QuantLinear

# PEFT's own layers save their inputs again, in float32, and DoRA its outputs too.
_PLAIN_PATH_FACTOR = 4


@dataclass(frozen=True)
class Footprint:
    """`tokens` is what this rank has of a batch. The widths are in bytes for one token."""

    tokens: int
    resident: int  # weights, adapters, their summed gradients, one pass's gradients and AdamW's two moments
    hidden: int
    attention_saved: int
    attention_scratch: int
    mlp_saved: int
    mlp_scratch: int
    weight_scratch: int
    loss_scratch: int

    @classmethod
    def of(cls, model: Any, tokens: int, is_all_fused: bool, gathered: int = 0) -> Self:
        """`gathered` is the most bytes that a sharded model holds of other ranks' weights."""
        config, size, layer = model.config, model.dtype.itemsize, model.model.layers[0]
        hidden, inner = config.hidden_size * size, config.intermediate_size * size
        q, kv = (
            heads * layer.self_attn.head_dim * size
            for heads in (config.num_attention_heads, config.num_key_value_heads)
        )

        attention_saved = 2 * hidden + 2 * q + 2 * kv + (q + kv) * hasattr(layer.self_attn, "q_norm")
        mlp_saved = 2 * hidden + 2 * inner
        if policy_of(model).compute != "exact":
            mlp_saved += inner // 2  # the activation's codes
        factor = 1 if is_all_fused else _PLAIN_PATH_FACTOR

        logits = min(tokens, GPU_CHUNK_TOKENS if model.device.type == "cuda" else CPU_CHUNK_TOKENS) * config.vocab_size
        is_decoded = isinstance(base_of(model.lm_head), QuantLinear)
        is_trained = any(parameter.requires_grad for parameter in model.lm_head.parameters())
        return cls(
            tokens,
            resident=gathered
            + sum(held_bytes(weight) * (5 if weight.requires_grad else 1) for weight in model.parameters()),
            hidden=hidden,
            attention_saved=factor * attention_saved,
            attention_scratch=6 * q + 2 * kv,
            mlp_saved=factor * mlp_saved,
            mlp_scratch=factor * (3 * inner + hidden),
            weight_scratch=2 * config.hidden_size * inner,
            loss_scratch=logits * (size + 12 * is_trained) + config.vocab_size * hidden * (is_decoded + 2 * is_trained),
        )

    def peak(self, kept: int, recomputed: int, parked: int, tile: int) -> int:
        """The layers that keep their activations are the last ones, so those are gone before any is recomputed."""
        stream = self.tokens * self.hidden
        loss = 3 * stream + self.loss_scratch
        kept_layer = self.tokens * (self.attention_saved + self.mlp_saved)
        kept_scratch = stream + self.tokens * max(self.mlp_scratch, self.attention_scratch) + self.weight_scratch
        with_kept = kept * kept_layer + max(loss, kept_scratch if kept else 0)

        tile_scratch = min(tile, self.tokens) * (self.mlp_saved + self.mlp_scratch) + self.weight_scratch
        recomputing = self.tokens * self.attention_saved + (3 + bool(parked)) * stream
        recomputing += max(tile_scratch, self.tokens * self.attention_scratch)
        return self.resident + recomputed * stream + max(with_kept, recomputing if recomputed + parked else 0)
