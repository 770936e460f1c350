"""The quantized embedding."""

import torch
from torch import Tensor, nn

from qtrain.formats.base import Weight
from qtrain.layers.packed import Packed


class QuantEmbedding(Packed, nn.Embedding):  # type: ignore[override]
    """A frozen table that stays packed; only the rows that are asked for are decoded. PEFT wraps it unaided."""

    embed_scale: Tensor | None

    def __init__(
        self, weight: Weight, compute_dtype: torch.dtype, padding_idx: int | None = None, scale: Tensor | None = None
    ) -> None:
        super().__init__(weight, compute_dtype)
        self.num_embeddings, self.embedding_dim = weight.format.out_features, weight.format.in_features
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        # Gemma's. It is no part of the weight, which a tied head reads too. PEFT scales its adapters by this name.
        self.register_buffer("embed_scale", scale, persistent=False)
        # transformers takes a model's dtype from its first float Parameter, which would be an adapter's, in float32.
        # ZeRO-3 takes it from the very first, so this goes before the packed tensors.
        marker = nn.Parameter(self.first_tensor.new_zeros(1, dtype=compute_dtype), requires_grad=False)
        self._parameters = {"dtype_marker": marker, **self._parameters}

    @torch.compiler.disable
    def forward(self, ids: Tensor) -> Tensor:
        rows = self._decode_rows(ids.flatten()).contiguous().view(*ids.shape, self.embedding_dim)
        return rows if self.embed_scale is None else rows * self.embed_scale.to(rows.dtype)

    def extra_repr(self) -> str:
        return str(self.format)
