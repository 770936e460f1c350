"""Estimates the bytes that a fused training pass holds, from the model's sizes alone."""

from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist

from qtrain.distributed.units import held_bytes
from qtrain.engine.host_embedding import can_move_embedding
from qtrain.engine.placement import hosted_tensors
from qtrain.fused.head import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from qtrain.fused.llama import window_of
from qtrain.fused.lora_modules import base_of
from qtrain.layers.linear import QuantLinear, backend_of
from qtrain.layers.matmul.choice import can_share
from qtrain.ops.attention_memo import LEAST_SPAN
from qtrain_kernels.lora.spare_columns import SPARE_COLUMNS

# PEFT's own layers save their inputs again, in float32, and DoRA its outputs too.
_PLAIN_PATH_FACTOR = 4


@dataclass(frozen=True)
class MemoryEstimate:
    """`tokens` is what this rank has of a batch. The widths are in bytes for one token."""

    tokens: int
    resident: int  # weights, adapters, their summed gradients, one pass's gradients and AdamW's two moments
    spare: int  # what a lean plan does without, of that
    hidden: int
    attention_saved: int
    attention_scratch: int
    attention_result: int  # 0 where documents or windows are too short for saving it to pay
    mlp_saved: int
    mlp_scratch: int
    weight_scratch: int
    loss_scratch: int

    @classmethod
    def of(
        cls,
        model: Any,
        tokens: int,
        is_all_fused: bool,
        gathered: int = 0,
        longest: int = 0,
        compute: str | None = "exact",
    ) -> Self:
        """A sharded model holds up to `gathered` bytes of other ranks' weights. No document exceeds `longest`."""
        config, size, layer = model.config, model.dtype.itemsize, model.model.layers[0]
        hidden, inner = config.hidden_size * size, config.intermediate_size * size
        head = layer.self_attn.head_dim * size
        q, kv = config.num_attention_heads * head, config.num_key_value_heads * head

        gate = base_of(layer.mlp.gate_proj)
        is_alone = isinstance(gate, QuantLinear) and not can_share(gate.format, backend_of(gate).name)
        norms_write_codes = compute != "exact" and not is_alone
        norm_saved = 2 * hidden + (0 if norms_write_codes else SPARE_COLUMNS * size)
        attention_saved = norm_saved + 2 * q + 2 * kv + (q + kv) * hasattr(layer.self_attn, "q_norm")
        mlp_saved = norm_saved + 2 * inner
        mlp_scratch, decoded_together = 3 * inner + hidden, 2
        if is_alone:
            is_one_matrix = gate.first_tensor is getattr(base_of(layer.mlp.up_proj), "first_tensor", None)
            decoded_together = 1 + is_one_matrix
            mlp_scratch += hidden + decoded_together * inner  # one matrix's rows, between their two transforms
        elif norms_write_codes:
            mlp_saved += inner // 2  # the activation's codes
        span = min(longest, max(window_of(each) or longest for each in model.model.layers))
        factor = 1 if is_all_fused else _PLAIN_PATH_FACTOR

        logits = min(tokens, GPU_CHUNK_TOKENS if model.device.type == "cuda" else CPU_CHUNK_TOKENS) * config.vocab_size
        is_decoded = isinstance(base_of(model.lm_head), QuantLinear)
        is_trained = any(parameter.requires_grad for parameter in model.lm_head.parameters())
        held = sum(held_bytes(weight) * (5 if weight.requires_grad else 1) for weight in model.parameters())
        return cls(
            tokens,
            resident=gathered + held - _bytes_on_host(model),
            spare=_spare_bytes(model) if model.device.type == "cuda" and not gathered else 0,
            hidden=hidden,
            attention_saved=factor * attention_saved,
            attention_scratch=6 * q + 2 * kv,
            attention_result=(q + 4 * config.num_attention_heads) * (span >= LEAST_SPAN),
            mlp_saved=factor * mlp_saved,
            mlp_scratch=factor * mlp_scratch,
            weight_scratch=decoded_together * config.hidden_size * inner,
            loss_scratch=logits * (size + 12 * is_trained) + config.vocab_size * hidden * (is_decoded + 2 * is_trained),
        )

    @property
    def lasting(self) -> int:
        """What every plan holds from its first step to its last."""
        return self.resident - self.spare

    def saved_to_recompute(self, saves_attention: bool) -> int:
        return self.tokens * (self.hidden + saves_attention * self.attention_result)

    def peak(self, kept: int, recomputed: int, offloaded: int, tile: int, saves_attention: bool) -> int:
        """The layers that keep their activations are the last ones, so those are gone before any is recomputed."""
        residual, saved = self.tokens * self.hidden, self.saved_to_recompute(saves_attention)
        loss = 3 * residual + self.loss_scratch
        kept_layer = self.tokens * (self.attention_saved + self.mlp_saved)
        kept_scratch = residual + self.tokens * max(self.mlp_scratch, self.attention_scratch) + self.weight_scratch
        with_kept = kept * kept_layer + max(loss, kept_scratch if kept else 0)

        tile_scratch = min(tile, self.tokens) * (self.mlp_saved + self.mlp_scratch) + self.weight_scratch
        recomputing = self.tokens * self.attention_saved + 3 * residual + bool(offloaded) * saved
        recomputing += max(tile_scratch, self.tokens * self.attention_scratch)
        return self.resident + recomputed * saved + max(with_kept, recomputing if recomputed + offloaded else 0)


def _bytes_on_host(model: Any) -> int:
    """Less what the prefetcher holds on the device: two layers, and the head while it is used."""

    def hosted(module: Any) -> int:
        return sum(tensor.nbytes for tensor in hosted_tensors(module))

    return hosted(model.model) - 2 * max(map(hosted, model.model.layers)) if model.device.type == "cuda" else 0


def _spare_bytes(model: Any) -> int:
    """The embedding, and one pass's gradients, which only a graph and DDP hold apart from the summed ones."""
    spare = [model.model.embed_tokens.weight] if can_move_embedding(model) else []
    if not dist.is_initialized() or dist.get_world_size() == 1:
        spare += [weight for weight in model.parameters() if weight.requires_grad]
    return sum(map(held_bytes, spare))
