"""The quantized linear layer."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.formats.base import Dense, Weight, decode_transposed
from qtrain.formats.gptq import read_gptq
from qtrain.layers.guards import FrozenParameter, WeightGuard
from qtrain.layers.product import FrozenProduct, compute_dtype_of


class QuantLinear(nn.Linear):
    """A frozen linear layer whose weight stays packed. Build one with `from_gptq`.

    It computes in its input's dtype, or autocast's. The packed tensors are integer Parameters, so they move, save and
    shard with the module, and no cast changes them. It subclasses `nn.Linear` so that PEFT wraps it unaided.
    """

    def __init__(self, weight: Weight, bias: Tensor | None, compute_dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        self.in_features, self.out_features = weight.format.in_features, weight.format.out_features
        self.compute_dtype = compute_dtype  # PEFT reads this name to choose the adapters' dtype
        self._format, self._spec = weight.format, weight.format.to_spec()
        self._tensor_names = weight.format.tensor_names
        for name, tensor in zip(self._tensor_names, weight.tensors, strict=True):
            # Layers that read parts of one matrix are given the same Parameters.
            frozen = tensor if isinstance(tensor, FrozenParameter) else FrozenParameter(tensor, requires_grad=False)
            self.register_parameter(name, frozen)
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
        out = FrozenProduct.apply(x.reshape(-1, self.in_features).to(dtype), bias, self._spec, *self._tensors())
        return out.view(*x.shape[:-1], self.out_features)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight that the layer computes with, `[out, in]`, in `dtype` or else the layer's own."""
        return decode_transposed([stored_weight(self)], dtype or self.compute_dtype).T.contiguous()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return WeightGuard((self.out_features, self.in_features), self.compute_dtype, self.W_q.device)

    @property
    def W_q(self) -> Tensor:
        """For PEFT: DoRA calls `dequantize()` on layers that have this attribute."""
        return getattr(self, self._tensor_names[0])

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._tensor_names]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `to()` and `half()` come through here; follow them as a dense weight would.
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.W_q.device)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self._format}, bias={self.bias is not None}"


def stored_weight(layer: nn.Linear) -> Weight:
    """A quantized or dense layer's weight, as it is held at this moment. Do not keep it: sharding swaps tensors."""
    if isinstance(layer, QuantLinear):
        return Weight(layer._format, layer._tensors())
    return Weight(Dense(layer.out_features, layer.in_features), [layer.weight])
