"""What codebooks depend on in a model: the shape of its keys, and how it rotates them."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.model_parts import language_model_of
from qtrain_kernels.kv.rotation import Rotation


class Geometry(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        config = language_model_of(model).config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(config.num_hidden_layers, heads, size)

    def __str__(self) -> str:
        return f"{self.layers} layers with {self.kv_heads} key heads of size {self.head_dim}"


def rotary_module_of(model: nn.Module) -> nn.Module:
    language_model = language_model_of(model)
    rotary = getattr(language_model.base_model, "rotary_emb", None)
    if rotary is None or not hasattr(rotary, "inv_freq"):
        kind = language_model.config.model_type
        raise QtrainError(f"a codebook cache needs one RoPE for all layers, which this {kind} model does not have")
    check_rotary(rotary, Geometry.of(model).head_dim)
    return rotary


def check_rotary(rotary: Any, head_dim: int) -> None:
    if not torch.is_tensor(getattr(rotary, "inv_freq", None)):
        raise QtrainError(f"rotary is a {type(rotary).__name__}, with no inv_freq; pass model.model.rotary_emb")
    if rotary.inv_freq.shape != (head_dim // 2,):
        turned = 2 * rotary.inv_freq.numel()
        raise QtrainError(
            f"RoPE turns {turned} channels, but heads have {head_dim}; codebooks need it to turn them all"
        )


def rotation_at(rotary: Any, positions: Tensor) -> Rotation:
    """Read anew for each call, since some kinds of RoPE change their frequencies as a text grows."""
    frequencies = rotary.inv_freq.to(positions.device, torch.float32).contiguous()
    return Rotation(frequencies, positions.int(), float(getattr(rotary, "attention_scaling", 1.0)))
