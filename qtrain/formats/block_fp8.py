"""FP8 values with a scale for each block. `qtrain_kernels.block_fp8.decode` gives the layout.

Both are held as integers, so that no cast changes them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.formats.base import Format, NativeMatmul, Weight, add_into, require_finite
from qtrain.formats.grid import Grid, Levels
from qtrain_kernels.block_fp8 import decode
from qtrain_kernels.block_fp8.matmul import BLOCK, matmul
from qtrain_kernels.decode import TileDecoder

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_NEGLIGIBLE = 1e-30  # a block below this rounds to zeros, and its scale stays within float32's range


@dataclass(frozen=True)
class BlockFp8(Format):
    block_rows: int
    block_columns: int
    tensor_names = ("codes", "scale_bits")
    code_bits = 8

    @property
    def name(self) -> str:
        is_per_channel = (self.block_rows, self.block_columns) == (1, self.in_features)
        return "FP8, per channel" if is_per_channel else f"FP8, blocks of {self.block_rows}x{self.block_columns}"

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        decode.decode(out, self.blocks(tensors))

    def tile_decoder(self, tensors: Sequence[Tensor]) -> TileDecoder:
        return decode.tile_decoder(self.blocks(tensors))

    def grid(self, tensors: Sequence[Tensor]) -> Grid:
        table = torch.arange(256, device=tensors[0].device).byte().view(torch.float8_e4m3fn).float()
        scales = decode.scale_of_each(self.blocks(tensors))
        return Levels(tensors[0].int(), table, scales, lambda codes: [codes.byte().contiguous(), *tensors[1:]])

    @property
    def native_matmul(self) -> NativeMatmul | None:
        fits = self.block_rows == self.block_columns == BLOCK
        return NativeMatmul(_matmul, _stacked, is_fp8=True) if fits else None

    def blocks(self, tensors: Sequence[Tensor]) -> decode.Fp8Blocks:
        return decode.Fp8Blocks(tensors[0], tensors[1].view(torch.float32), self.block_rows, self.block_columns)


def _matmul(
    x: Tensor, weight: Weight, backward: bool, addend: Tensor | None, out: Tensor | None, **_: object
) -> Tensor:
    assert isinstance(weight.format, BlockFp8)
    return add_into(out, matmul(x, weight.format.blocks(weight.tensors), backward), addend)


def _stacked(weights: Sequence[Weight]) -> Sequence[Weight]:
    """Copying the codes costs less than rounding the rows again for each weight."""
    if len(weights) == 1 or any(weight.format.out_features % BLOCK for weight in weights[:-1]):
        return weights
    codes, scales = (torch.cat(parts) for parts in zip(*(weight.tensors for weight in weights), strict=True))
    return [Weight(replace(weights[0].format, out_features=len(codes)), [codes, scales])]


def block_fp8_weight(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Weight:
    """From E4M3 `[out, in]` codes, and a scale for each `block` of that many outputs and inputs."""
    codes = codes.contiguous().view(torch.uint8)
    if (codes | 0x80).max() == 0xFF:
        raise QtrainError("weight holds NaN; the checkpoint is damaged")
    return Weight(BlockFp8(len(codes), codes.shape[1], *block), [codes, scales.float().contiguous().view(torch.int32)])


def round_to_fp8(dense: Tensor, block: tuple[int, int] = (128, 128)) -> Weight:
    """Quantize an `[out, in]` weight, giving each block's largest magnitude the largest code.

    Only correctly rounded operations are used, so every device gives the same bytes.
    """
    require_finite(dense)
    (N, K), (rows, columns) = dense.shape, block
    blocks = F.pad(dense.float(), (0, -K % columns, 0, -N % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    absmax = blocks.abs().amax((1, 3), keepdim=True)
    gains = torch.where(absmax > _NEGLIGIBLE, absmax.reciprocal() * _LARGEST, 1.0)
    codes = (blocks * gains).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return block_fp8_weight(codes.flatten(2).flatten(0, 1)[:N, :K], gains.reciprocal()[:, 0, :, 0], block)
