"""The values that a GGUF matrix can take if its scales stay, and the bytes of new codes. This needs no encoder."""

from typing import Any

import torch
from torch import Tensor

from qtrain.formats.base import Weight, decode_transposed
from qtrain.formats.gguf import BLOCK_TYPES, code_runs, gguf_weight
from qtrain.quantize.grids import Grid
from qtrain_kernels.bit_packing import pack, unpack
from qtrain_kernels.gguf import IQ4_VALUES


class GgufGrid(Grid):
    """A value is `lowest + scale * level[code]`. The levels rise from 0, and a scale may be negative."""

    step = 1

    def __init__(self, kind: str, rows: Tensor) -> None:
        """`rows` are the file's bytes, `[out, bytes in a row]`."""
        super().__init__([weight := gguf_weight(kind, rows)])
        self._kind, self._rows, layout = kind, rows, BLOCK_TYPES[kind][0]
        self._planes = dict(zip(layout.planes, weight.tensors, strict=True))
        self._bits = {"low": layout.low_bits} | ({"high": layout.high_bits} if layout.high_bits else {})
        low, *high = (
            unpack(self._planes[name], bits, weight.format.in_features).T for name, bits in self._bits.items()
        )
        self.codes = (low | high[0] << layout.low_bits if high else low).contiguous()

        table = IQ4_VALUES if layout.uses_table else range(2 ** sum(self._bits.values()))
        self._levels = torch.tensor(table, dtype=torch.float32, device=rows.device) - table[0]
        self._midpoints, self._spacings = (self._levels[:-1] + self._levels[1:]) / 2, torch.gradient(self._levels)[0]
        self._lowest, highest = (
            decode_transposed(self.weights(torch.full_like(self.codes, code)), torch.float32).T.contiguous()
            for code in (0, len(table) - 1)
        )
        self._scales = highest.sub_(self._lowest).div_(self._levels[-1])

    def values(self, codes: Tensor, at: Any = ...) -> Tensor:
        return self._levels[codes].mul_(self._scales[at]).add_(self._lowest[at])[..., None]

    def nearest(self, targets: Tensor, codes: Tensor, at: Any = ...) -> Tensor:
        scaled = (targets[..., 0] - self._lowest[at]).div_(scales := self._scales[at]).contiguous()
        found = torch.bucketize(scaled, self._midpoints, out_int32=True)
        # llama.cpp never writes -128, and its dot products negate codes.
        return torch.where(scales == 0, codes, found.clamp_(min=int(self._kind == "Q8_0")))

    def spacing(self, codes: Tensor, at: Any = ...) -> Tensor:
        return self._spacings[codes].mul_(self._scales[at]).abs_()

    def weights(self, codes: Tensor) -> list[Weight]:
        planes = self._planes | {name: pack(field.T, self._bits[name]) for name, field in self._fields(codes).items()}
        return [self._weights[0]._replace(tensors=list(planes.values()))]

    def rows(self, codes: Tensor) -> Tensor:
        """The file's bytes with these codes: the inverse of `gguf_weight`'s reading of them."""
        layout, sizes = BLOCK_TYPES[self._kind]
        blocks = self._rows.reshape(-1, sum(sizes.values())).clone()
        parts = dict(zip(sizes, blocks.split(list(sizes.values()), dim=1), strict=True))
        runs = code_runs(self._kind)
        for name, field in self._fields(codes.view(-1, layout.block_size)).items():
            shifts = torch.arange(0, 8, self._bits[name], dtype=torch.uint8, device=codes.device)[:, None]
            stored = (field.byte().unflatten(1, (-1, len(shifts), runs[name])) << shifts).sum(2, dtype=torch.uint8)
            parts[name].copy_(stored.flatten(1) ^ (0x80 if self._kind == "Q8_0" else 0))
        return blocks.view_as(self._rows)

    def _fields(self, codes: Tensor) -> dict[str, Tensor]:
        fields = {"low": codes & (1 << self._bits["low"]) - 1, "high": codes >> self._bits["low"]}
        return {name: fields[name] for name in self._bits}
