"""The quantized linear layer."""

from typing import Self

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.formats.base import Dense, Weight
from qtrain.formats.gptq import read_gptq
from qtrain.layers.frozen import FrozenMatmul, compute_dtype_of
from qtrain.layers.matmul.choice import is_one_token
from qtrain.layers.placed import Placed, backend_of


class QuantLinear(Placed, nn.Linear):  # type: ignore[override]
    """A frozen linear layer whose weight stays packed. Build one with `from_gptq`.

    It computes in its input's dtype, or autocast's. The packed tensors are integer Parameters, so they move, save and
    shard with the module, and no cast changes them. It subclasses `nn.Linear` so that PEFT wraps it unaided.
    """

    def __init__(self, weight: Weight, bias: Tensor | None, compute_dtype: torch.dtype) -> None:
        super().__init__(weight, compute_dtype)
        self.in_features, self.out_features = weight.format.in_features, weight.format.out_features
        self._spec = weight.format.to_spec()
        if bias is not None and bias.shape != (self.out_features,):
            raise QtrainError(f"bias has shape {list(bias.shape)}, but the layer has {self.out_features} outputs")
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        g_idx: Tensor | None,
        bits: int,
        *,
        bias: Tensor | None = None,
        checkpoint_format: str = "gptq",
        group_size: int | None = None,
    ) -> Self:
        """Build a layer from one module's tensors, as a GPTQ checkpoint holds them.

        Args:
            qweight: int32 `[in * bits / 32, out]`.
            scales: float `[groups, out]`.
            qzeros: int32 `[groups, out * bits / 32]`.
            g_idx: each input's group, or None for groups of consecutive inputs.
            bits: 2, 3, 4 or 8.
            bias: `[out]`; frozen until you set `layer.bias.requires_grad`.
            checkpoint_format: "gptq", which stores zero points minus one, or "gptq_v2".
            group_size: needed only if `g_idx` is None and the last group is short.
        """
        weight = read_gptq(qweight, scales, qzeros, g_idx, bits, checkpoint_format, group_size)
        return cls(weight, bias, scales.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.shape[-1] != self.in_features:
            raise QtrainError(f"expected floats of shape [..., {self.in_features}], got {x.dtype} {list(x.shape)}")
        dtype = compute_dtype_of(x)
        bias = None if self.bias is None else self.bias.to(dtype)
        rows = x.reshape(-1, self.in_features).to(dtype)
        out = FrozenMatmul.apply(rows, bias, self._spec, backend_of(self, is_one_token(x)), *self._tensors())
        return out.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.format}, bias={self.bias is not None}"


def stored_weight(layer: nn.Linear) -> Weight:
    """A quantized or dense layer's weight, as it is held at this moment. Do not keep it: sharding swaps tensors."""
    if isinstance(layer, QuantLinear):
        return Weight(layer.format, layer._tensors())
    return Weight(Dense(layer.out_features, layer.in_features), [layer.weight])
