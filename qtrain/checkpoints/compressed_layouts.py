"""How compressed-tensors stores one layer, by its `format`. A `weight_scale` serves each block of the weight, which may
be a group of one output's inputs, a whole output, or everything.

    pack-quantized         weight_packed   int32 [N, ceil(K * bits / 32)]   packed along the inputs, plus 2**(bits - 1)
    int-quantized          weight          int8 [N, K]
    float-quantized        weight          e4m3 [N, K]
    nvfp4-pack-quantized   weight_packed   uint8 [N, K / 2]   e4m3 scales, which `weight_global_scale` divides
    mxfp4-pack-quantized   weight_packed   uint8 [N, K / 2]   scales are powers of two, in bytes

Integers may have a `weight_zero_point` for each scale, stored as the codes are but packed along the outputs, and with
actorder "group" a `weight_g_idx`, which gives each input's group.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.checkpoints.tensors import Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.block_fp8 import block_fp8_weight
from qtrain.formats.fp4 import fp4_weight
from qtrain.formats.grouped_int import grouped_int_weight, words_of
from qtrain_kernels.bit_packing import unpack, word_count
from qtrain_kernels.fp4 import MX_GROUP, NV_GROUP
from qtrain_kernels.sizes import ceil_div

Shape = tuple[int, int]

_LEAST_DIVISOR = 1e-30  # it is 2,688 over the largest weight


@dataclass(frozen=True)
class Layout(ABC):
    """The weights of one entry of `config_groups`."""

    bits: int
    block: tuple[int | None, int | None]  # the outputs and the inputs that share a scale; None for all of them
    symmetric: bool
    act_order: bool

    codes_name: ClassVar[str]
    codes_dtype: ClassVar[torch.dtype]
    supported: ClassVar[dict[str, tuple[object, ...]]]  # the settings' values

    @abstractmethod
    def read(self, codes: Tensor, tensors: Tensors, module: str, shape: Shape) -> Weight:
        """Take the layer's other tensors."""

    @abstractmethod
    def write(self, weight: Weight) -> Tensor:
        """The codes that `read` was given."""

    def codes_shape(self, shape: Shape) -> Shape:
        return shape[0], ceil_div(shape[1] * self.bits, 8 * self.codes_dtype.itemsize)

    def scales_shape(self, shape: Shape) -> Shape:
        return ceil_div(shape[0], self.block[0] or shape[0]), ceil_div(shape[1], self.block[1] or shape[1])

    def _take_scales(self, tensors: Tensors, module: str, shape: Shape) -> Tensor:
        """Their shape has been checked. One for the whole weight is repeated for each output."""
        scales = tensors.take_floats(name := f"{module}.weight_scale", tensors.peek(name).shape)
        return scales if self.block[0] else scales.reshape(1, 1).repeat(shape[0], 1)


class _Integers(Layout):
    """The grouped-integer format's tensors, transposed."""

    @abstractmethod
    def _words(self, codes: Tensor) -> Tensor: ...

    @abstractmethod
    def _take_zeros(self, tensors: Tensors, name: str, scales: Tensor) -> Tensor: ...

    def read(self, codes: Tensor, tensors: Tensors, module: str, shape: Shape) -> Weight:
        scales = self._take_scales(tensors, module, shape)
        if (name := f"{module}.weight_zero_point") in tensors or not self.symmetric:
            zeros = self._take_zeros(tensors, name, scales)
        else:
            zeros = torch.full(scales.shape, 2 ** (self.bits - 1))
        if (name := f"{module}.weight_g_idx") in tensors or self.act_order:
            groups, last = tensors.take_exactly(name, torch.int32, shape[1:]), scales.shape[1] - 1
            if groups.min() < 0 or groups.max() > last:
                raise QtrainError(f"{name} must lie between 0 and {last}, the groups that weight_scale has")
        else:
            groups = torch.arange(shape[1]) // min(self.block[1] or shape[1], shape[1])
        return grouped_int_weight(self._words(codes).T, scales.T, zeros.T, groups, self.bits)


class PackedIntegers(_Integers):
    codes_name, codes_dtype = "weight_packed", torch.int32
    supported: ClassVar = {"type": ("int",), "num_bits": (4, 8), "strategy": ("group", "channel")}

    def read(self, codes: Tensor, tensors: Tensors, module: str, shape: Shape) -> Weight:
        if (stored := tensors.take_shaped(f"{module}.weight_shape", (2,)).tolist()) != list(shape):
            raise QtrainError(f"{module}.weight_shape holds {stored}, but config.json implies {list(shape)}")
        return super().read(codes, tensors, module, shape)

    def write(self, weight: Weight) -> Tensor:
        return words_of(weight).T

    def _words(self, codes: Tensor) -> Tensor:
        return codes

    def _take_zeros(self, tensors: Tensors, name: str, scales: Tensor) -> Tensor:
        packed = tensors.take_exactly(name, torch.int32, (word_count(len(scales), self.bits), scales.shape[1]))
        return unpack(packed, self.bits, len(scales))


class Int8(_Integers):
    """Flipping the top bit of a two's complement byte adds 128."""

    codes_name, codes_dtype = "weight", torch.int8
    supported: ClassVar = {"type": ("int",), "num_bits": (8,), "strategy": ("channel", "tensor", "group")}

    def write(self, weight: Weight) -> Tensor:
        return _bytes_of(words_of(weight), weight.format.in_features).view(torch.int8) ^ -128

    def _words(self, codes: Tensor) -> Tensor:
        return F.pad(codes ^ -128, (0, -codes.shape[1] % 4)).flatten().view(torch.int32).view(len(codes), -1)

    def _take_zeros(self, tensors: Tensors, name: str, scales: Tensor) -> Tensor:
        is_single = not self.block[0] and tensors.peek(name).numel() == 1
        zeros = tensors.take_exactly(name, torch.int8, tensors.peek(name).shape if is_single else scales.shape)
        return (zeros.int() + 128).expand_as(scales)


class Fp8(Layout):
    codes_name, codes_dtype = "weight", torch.float8_e4m3fn
    supported: ClassVar = {
        "type": ("float",),
        "num_bits": (8,),
        "strategy": ("channel", "tensor", "block", "group"),
        "symmetric": (True,),
    }

    def read(self, codes: Tensor, tensors: Tensors, module: str, shape: Shape) -> Weight:
        scales, zeros = self._take_scales(tensors, module, shape), tensors.take_optional(f"{module}.weight_zero_point")
        if zeros is not None and (zeros.is_complex() or zeros.float().any()):
            raise QtrainError(f"{module}.weight_zero_point is not zero, but FP8 weights are symmetric")
        with located(module):
            return block_fp8_weight(codes, scales, (self.block[0] or 1, self.block[1] or shape[1]))

    def write(self, weight: Weight) -> Tensor:
        return weight.tensors[0].view(self.codes_dtype)


class Mxfp4(Layout):
    codes_name, codes_dtype, scales_dtype = "weight_packed", torch.uint8, torch.uint8
    supported: ClassVar = {
        "type": ("float",),
        "num_bits": (4,),
        "strategy": ("group",),
        "group_size": (MX_GROUP,),
        "symmetric": (True,),
    }

    def read(self, codes: Tensor, tensors: Tensors, module: str, shape: Shape) -> Weight:
        if shape[1] % 2:
            raise QtrainError(f"{module}.weight_packed cannot hold {shape[1]} inputs, since FP4 packs them in pairs")
        scales = tensors.take_exactly(f"{module}.weight_scale", self.scales_dtype, self.scales_shape(shape))
        divisor = self._take_divisor(tensors, f"{module}.weight_global_scale")
        with located(module):
            return fp4_weight(codes, scales, divisor)

    def write(self, weight: Weight) -> Tensor:
        return fp4_pairs(weight)

    def _take_divisor(self, tensors: Tensors, name: str) -> Tensor | None:
        return None


class Nvfp4(Mxfp4):
    scales_dtype = torch.float8_e4m3fn
    supported: ClassVar = Mxfp4.supported | {"strategy": ("tensor_group",), "group_size": (NV_GROUP,)}

    def _take_divisor(self, tensors: Tensors, name: str) -> Tensor:
        if (divisor := tensors.take_reals(name, (1,) if tensors.peek(name).ndim else ())) < _LEAST_DIVISOR:
            raise QtrainError(f"{name} is {divisor.item():g}, which no weight has; the checkpoint is damaged")
        return divisor


def fp4_pairs(weight: Weight) -> Tensor:
    """The bytes that `fp4_weight` was given."""
    return _bytes_of(weight.tensors[0], weight.format.in_features // 2)


def _bytes_of(words: Tensor, count: int) -> Tensor:
    """The first of each output's, as `[out, count]`."""
    return words.T.flatten().view(torch.uint8).view(words.shape[1], -1)[:, :count]
