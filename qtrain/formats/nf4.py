"""bitsandbytes' NF4 and FP4, which differ only in their table. `qtrain_kernels.nf4` gives the layout.

In a checkpoint the weight is flattened by rows, each byte has its first code in the high nibble, and blocks run on
from one row into the next. Here codes and scales lie as GPTQ's do. Real numbers are held as the bits of float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtrain.formats.base import Format, Weight
from qtrain_kernels import nf4
from qtrain_kernels.bit_packing import pack
from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.nf4 import Nested


@dataclass(frozen=True)
class Nf4(Format):
    kind: str  # "nf4" or "fp4"
    block_size: int
    nested_span: int  # the weights whose scales share a scale; 0 without double quantization

    @property
    def name(self) -> str:
        return f"{self.kind.upper()}, blocks of {self.block_size}"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        nested = ("nested_table", "nested_scales", "nested_offset") if self.nested_span else ()
        return "qweight", "table", "scale_bits", *nested

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        nf4.decode(out, self.codes(tensors))

    def tile_decoder(self, tensors: Sequence[Tensor]) -> TileDecoder:
        return nf4.tile_decoder(self.codes(tensors))

    def codes(self, tensors: Sequence[Tensor]) -> nf4.TableCodes:
        table, scales, *rest = (part if part.dtype == torch.uint8 else part.view(torch.float32) for part in tensors[1:])
        nested = Nested(rest[0], rest[1], rest[2], self.nested_span) if rest else None
        return nf4.TableCodes(tensors[0], table, scales, math.gcd(self.in_features, self.block_size), nested)


def nf4_weight(
    kind: str, codes: Tensor, table: Tensor, absmax: Tensor, block_size: int, nested: Nested | None = None
) -> Weight:
    """From unpacked `[out, in]` codes and a checkpoint's other tensors, whose sizes agree and whose reals are float32.

    Where blocks cross rows, each scale is repeated for every piece of its block that all rows can have.
    """
    (N, K), group_size = codes.shape, math.gcd(codes.shape[1], block_size)
    scales = absmax.repeat_interleave(block_size // group_size)[: N * K // group_size].view(N, -1).T
    rest = [part.contiguous() for part in (table, scales, *(nested[:3] if nested else ()))]
    tensors = [pack(codes.T, 4), *(part if part.dtype == torch.uint8 else part.view(torch.int32) for part in rest)]
    return Weight(Nf4(N, K, kind, block_size, nested.span if nested else 0), tensors)
