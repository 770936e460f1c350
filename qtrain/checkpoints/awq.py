"""AWQ checkpoints in the gemm layout. The tensors have GPTQ's names, but not its layout.

    qweight   int32 [K, N / 8]   4-bit codes, packed along the outputs
    qzeros    int32 [G, N / 8]   true zero points, packed in the same way
    scales    float [G, N]

From the lowest nibble up, word `c` holds outputs `8c +` 0, 2, 4, 6, 1, 3, 5, 7. AWQ's scaling of the activations is
already folded into the norms and the neighbouring layers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError
from qtrain.formats.base import Weight
from qtrain.formats.grouped_int import grouped_int_weight, words_of
from qtrain_kernels.bit_packing import pack, unpack
from qtrain_kernels.sizes import ceil_div

_BITS = 4
_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclass(frozen=True)
class AwqSettings:
    group_size: int  # -1 for one group of all the inputs
    symmetric: bool
    file_stem = "model"

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        """AutoAWQ's side file has its own names for the bits and the group size."""
        for key in ("version", "format", "checkpoint_format"):
            if (layout := str(config.get(key) or "gemm").lower()) != "gemm":
                raise QtrainError(f"the AWQ layout {layout!r} is not supported; use a 'gemm' file")
        if config.get("backend") == "llm-awq":
            raise QtrainError("the AWQ layout of the backend 'llm-awq' is not supported; use a 'gemm' file")
        if (bits := config.get("bits", config.get("w_bit"))) != _BITS:
            raise QtrainError(f"bits is {bits!r}, but AWQ's gemm layout has 4")
        group_size = config.get("group_size", config.get("q_group_size"))
        if type(group_size) is not int or (group_size < 1 and group_size != -1):
            raise QtrainError(f"group_size is {group_size!r}, not a number of inputs or -1")
        return cls(group_size, symmetric=not config.get("zero_point", True))

    def read_weights(self, tensors: Tensors, shapes: Shapes) -> Iterator[tuple[str, Weight]]:
        for module, shape in shapes.items():
            if tensors.holds_packed(module, "qweight", "qzeros", "scales"):
                yield module, self._read_weight(tensors, module, *shape)

    def stored_codes(self, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
        return f"{module}.qweight", pack_awq(unpack(words_of(weight), _BITS, weight.format.in_features))

    def _read_weight(self, tensors: Tensors, module: str, out_features: int, in_features: int) -> Weight:
        if out_features % 8:
            raise QtrainError(f"{module}.qweight cannot hold {out_features} outputs, since AWQ packs them in eights")
        group_size = in_features if self.group_size == -1 else min(self.group_size, in_features)
        group_count = ceil_div(in_features, group_size)
        codes = unpack_awq(tensors.take_exactly(f"{module}.qweight", torch.int32, (in_features, out_features // 8)))
        zeros = unpack_awq(tensors.take_exactly(f"{module}.qzeros", torch.int32, (group_count, out_features // 8)))
        scales = tensors.take_floats(f"{module}.scales", (group_count, out_features))
        if self.symmetric and (zeros != 8).any():
            raise QtrainError(f"the config says zero_point: false, but {module}.qzeros holds others than 8")
        return grouped_int_weight(pack(codes, _BITS), scales, zeros, torch.arange(in_features) // group_size, _BITS)


def unpack_awq(words: Tensor) -> Tensor:
    """`[rows, N / 8]` words to `[rows, N]` bytes, in the outputs' order."""
    fields = [(words >> _BITS * nibble).to(torch.uint8) & 0xF for nibble in _NIBBLE_OF_OUTPUT]
    return torch.stack(fields, dim=-1).flatten(1)


def pack_awq(fields: Tensor) -> Tensor:
    """The inverse of `unpack_awq`."""
    in_nibble_order = fields.unflatten(1, (-1, 8))[..., [_NIBBLE_OF_OUTPUT.index(nibble) for nibble in range(8)]]
    return pack(in_nibble_order.flatten(1).T, _BITS).T
