"""Estimates the bytes that a fused training pass holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist
from torch import nn

from qtrain.distributed.experts import own_parameters
from qtrain.distributed.units import held_bytes
from qtrain.engine.host_embedding import can_move_embedding
from qtrain.engine.layer_bytes import LayerBytes
from qtrain.engine.placement import hosted_tensors
from qtrain.fused.head import chunk_tokens
from qtrain.layers.linear import QuantLinear
from qtrain.model_parts import ModelParts, decoder_layers, untied_tables, unwrapped
from qtrain.ops.offload import pinned_bytes


@dataclass(frozen=True)
class MemoryEstimate:
    tokens: int  # what this rank has of a batch
    resident: int  # weights, adapters, their summed gradients, one pass's gradients and AdamW's two moments
    spare: int  # what a lean plan does without, of that
    layers: tuple[LayerBytes, ...]
    loss_scratch: int

    @classmethod
    def of(cls, parts: ModelParts, layers: Sequence[LayerBytes], tokens: int, gathered: int = 0) -> Self:
        """A sharded model holds up to `gathered` bytes of other ranks' weights."""
        model, head, size = parts.model, unwrapped(parts.head), parts.model.dtype.itemsize
        logits = min(tokens, chunk_tokens(model.device)) * head.out_features
        is_trained = any(parameter.requires_grad for parameter in parts.head.parameters())
        copies = isinstance(head, QuantLinear) + 2 * is_trained
        held = sum(held_bytes(weight) * (5 if weight.requires_grad else 1) for weight in model.parameters())
        return cls(
            tokens,
            resident=gathered + held + sum(layer.constants for layer in layers) - _bytes_on_host(parts),
            spare=_spare_bytes(model) if model.device.type == "cuda" and not gathered else 0,
            layers=tuple(layers),
            loss_scratch=logits * (size + 12 * is_trained) + head.out_features * head.in_features * size * copies,
        )

    @property
    def lasting(self) -> int:
        """What every plan holds from its first step to its last."""
        return self.resident - self.spare

    @property
    def attention_result(self) -> int:
        return max(layer.attention_result for layer in self.layers)

    def saved_to_recompute(self, saves_attention: bool) -> int:
        """By the layer that saves the most."""
        return self.tokens * max(layer.hidden + saves_attention * layer.attention_result for layer in self.layers)

    def offloadable(self, host: int, saves_attention: bool) -> int:
        """How many layers have room in `host` bytes."""
        hidden = self.saved_to_recompute(saves_attention=False)
        each = pinned_bytes(hidden) + pinned_bytes(self.saved_to_recompute(saves_attention) - hidden)
        return min(len(self.layers), host // each)

    def peak(self, kept: int, recomputed: int, offloaded: int, tile: int, saves_attention: bool) -> int:
        """The layers that keep their activations are the last ones, so those are gone before any is recomputed."""
        tokens, first_kept = self.tokens, len(self.layers) - kept
        residual = tokens * self.layers[-1].hidden
        scratches = [3 * residual + self.loss_scratch]
        for layer in self.layers[first_kept:]:
            scratches.append(residual + tokens * max(layer.tile_scratch, layer.whole_scratch) + layer.weight_scratch)
        peaks = [
            tokens * sum(layer.whole_saved + layer.tile_saved for layer in self.layers[first_kept:]) + max(scratches)
        ]

        arriving = bool(offloaded) * self.saved_to_recompute(saves_attention)
        for layer in self.layers[:first_kept]:
            in_tile = min(tile, tokens) * (layer.tile_saved + layer.tile_scratch) + layer.weight_scratch
            peaks.append(
                tokens * layer.whole_saved + 3 * residual + arriving + max(in_tile, tokens * layer.whole_scratch)
            )
        waiting = self.layers[offloaded : offloaded + recomputed]
        inputs = tokens * sum(layer.hidden + saves_attention * layer.attention_result for layer in waiting)
        return self.resident + inputs + max(peaks)


def gathered_bytes(model: nn.Module) -> int:
    """What sharding will add: a table and two layers, since the next arrives while one works. Each arrives in a buffer
    and is copied out."""
    layers = [_parameter_bytes(layer) for layer in decoder_layers(model).values()]
    tables = [_parameter_bytes(table) for table in untied_tables(model)]
    rest = _parameter_bytes(model) - sum(layers) - sum(tables)
    return 2 * (rest + max(tables, default=0) + 2 * max(layers, default=0))


def _parameter_bytes(module: nn.Module) -> int:
    """Less any share of experts, which is never gathered."""
    return sum(parameter.nbytes for parameter in set(module.parameters()) - own_parameters(module))


def _bytes_on_host(parts: ModelParts) -> int:
    """Less what the prefetcher holds on the device: two layers, and the head while it is used."""

    def hosted(module: Any) -> int:
        return sum(tensor.nbytes for tensor in hosted_tensors(module))

    return hosted(parts.decoder) - 2 * max(map(hosted, parts.layers)) if parts.model.device.type == "cuda" else 0


def _spare_bytes(model: Any) -> int:
    """The embedding, and one pass's gradients, which only a graph and DDP hold apart from the summed ones."""
    spare = [model.get_input_embeddings().weight] if can_move_embedding(model) else []
    if not dist.is_initialized() or dist.get_world_size() == 1:
        spare += [weight for weight in model.parameters() if weight.requires_grad]
    return sum(map(held_bytes, spare))
