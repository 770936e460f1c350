"""What the quantized linear layer and the quantized embedding share: a frozen weight that stays packed."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from qtrain.formats.base import Weight, decode_stacked, decode_transposed
from qtrain.layers.guards import FrozenParameter, WeightGuard, guard_merges_over


class Packed(nn.Module):
    """The tensors are integer Parameters, so they move, save and shard with the module, and no cast changes them."""

    def __init__(self, weight: Weight, compute_dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # not that of a subclass's other base, which would allocate a dense weight
        guard_merges_over(Packed)
        self.compute_dtype = compute_dtype  # PEFT reads this name to choose the adapters' dtype
        self.format, self._tensor_names = weight.format, weight.format.tensor_names
        for name, tensor in zip(self._tensor_names, weight.tensors, strict=True):
            # Layers that read one matrix are given the same Parameters.
            frozen = tensor if isinstance(tensor, FrozenParameter) else FrozenParameter(tensor, requires_grad=False)
            self.register_parameter(name, frozen)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight that the layer computes with, `[out, in]`, in `dtype` or else the layer's own."""
        return decode_transposed([self._on_device()], dtype or self.compute_dtype).T.contiguous()

    @property
    def weight(self) -> Tensor:
        shape = self.format.out_features, self.format.in_features
        stored = self._tensors()  # all of them: ZeRO-3 gathers what a pass reads, and every rank must read the same
        return WeightGuard(stored[0], shape, self.compute_dtype, self._device, self._decode_rows)

    @property
    def W_q(self) -> Tensor:
        """For PEFT. DoRA calls `dequantize()` on layers that have this attribute, and adapters go to its device.

        They would go to that of a `qweight` first, so no format has a tensor of that name.
        """
        return self.weight

    @property
    def first_tensor(self) -> Tensor:
        """The same object in all the layers that read one matrix."""
        return getattr(self, self._tensor_names[0])

    @property
    def _device(self) -> torch.device:
        return self.first_tensor.device

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._tensor_names]

    def _on_device(self) -> Weight:
        return Weight(self.format, self._tensors()).to(self._device)

    def _decode_rows(self, rows: slice | Tensor) -> Tensor:
        weight = self._on_device()
        ids = torch.arange(self.format.out_features, device=self._device)[rows] if isinstance(rows, slice) else rows
        if not len(ids):
            return ids.new_empty(0, self.format.in_features, dtype=self.compute_dtype)
        with torch.autocast(self._device.type, enabled=False):
            if picked := weight.format.rows(weight.tensors, ids):
                return decode_stacked([picked], self.compute_dtype)
            return decode_transposed([weight], self.compute_dtype).T[ids]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `to()` and `half()` come through here; follow them as a dense weight would.
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self._device)).dtype
        return super()._apply(fn, recurse)
