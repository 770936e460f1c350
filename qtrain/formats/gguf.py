"""GGUF's twelve block types, read into the planes that `qtrain_kernels.gguf` describes.

They take the file's size, but that 6-bit scales are padded to whole bytes, since kernels that unpack them are far
slower. That is an eighth of a bit more for each weight. All are held as integers that collectives can send.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.formats.base import Format, Weight, decode_transposed
from qtrain.formats.grid import Grid, Levels
from qtrain_kernels import gguf
from qtrain_kernels.bit_packing import pack
from qtrain_kernels.decode import TileDecoder
from qtrain_kernels.gguf import Layout

# Each type's layout, and the bytes of its block's parts, in the file's order.
BLOCK_TYPES = {
    "Q4_0": (Layout(32, 32, 4, zero=8), {"d": 2, "low": 16}),
    "Q4_1": (Layout(32, 32, 4, has_mins=True), {"d": 2, "m": 2, "low": 16}),
    "Q5_0": (Layout(32, 32, 4, 1, zero=16), {"d": 2, "high": 4, "low": 16}),
    "Q5_1": (Layout(32, 32, 4, 1, has_mins=True), {"d": 2, "m": 2, "high": 4, "low": 16}),
    "Q8_0": (Layout(32, 32, 8, zero=128), {"d": 2, "low": 32}),
    "IQ4_NL": (Layout(32, 32, 4, uses_table=True), {"d": 2, "low": 16}),
    "Q2_K": (Layout(256, 16, 2, has_mins=True, min_bits=4), {"scales": 16, "low": 64, "d": 2, "m": 2}),
    "Q3_K": (Layout(256, 16, 2, 1, zero=4), {"high": 32, "low": 64, "scales": 12, "d": 2}),
    "Q4_K": (Layout(256, 32, 4, has_mins=True, min_bits=6), {"d": 2, "m": 2, "scales": 12, "low": 128}),
    "Q5_K": (Layout(256, 32, 4, 1, has_mins=True, min_bits=6), {"d": 2, "m": 2, "scales": 12, "high": 32, "low": 128}),
    "Q6_K": (Layout(256, 16, 4, 2, zero=32), {"low": 128, "high": 64, "scales": 16, "d": 2}),
    "IQ4_XS": (Layout(256, 32, 4, uses_table=True), {"d": 2, "scales": 6, "low": 128}),
}
_WEIGHTS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Gguf(Format):
    kind: str

    @property
    def name(self) -> str:
        return f"GGUF {self.kind}"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """With the type, since PEFT saves an adapted embedding's, and another type's can have the same shapes."""
        return tuple(f"{self.kind.lower()}_{plane}" for plane in BLOCK_TYPES[self.kind][0].planes)

    @property
    def code_bits(self) -> int:
        layout = BLOCK_TYPES[self.kind][0]
        return layout.low_bits + layout.high_bits

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        gguf.decode(out, self._planes(tensors))

    def tile_decoder(self, tensors: Sequence[Tensor]) -> TileDecoder:
        return gguf.tile_decoder(self._planes(tensors))

    def grid(self, tensors: Sequence[Tensor]) -> Grid:
        """A group's levels run from the value of its first code to that of its last. This needs no encoder."""
        layout = BLOCK_TYPES[self.kind][0]

        def store(codes: Tensor) -> list[Tensor]:
            planes = [pack(field, bits) for _, bits, field in _code_fields(layout, codes.T)]
            return [*planes, *tensors[len(planes) :]]

        codes = gguf.codes_of(self._planes(tensors), self.in_features).T
        table = gguf.IQ4_VALUES if layout.uses_table else range(2**self.code_bits)
        levels = torch.tensor(table, dtype=torch.float32, device=codes.device) - table[0]
        lowest, highest = (
            decode_transposed([Weight(self, store(torch.full_like(codes, code)))], torch.float32).T.contiguous()
            for code in (0, len(table) - 1)
        )
        least = int(self.kind == "Q8_0")  # llama.cpp never writes -128, and its dot products negate codes
        return Levels(codes, levels, highest.sub_(lowest).div_(levels[-1]), store, offsets=lowest, least_code=least)

    def rows(self, tensors: Sequence[Tensor], outputs: Tensor) -> Weight:
        picked = [plane.unflatten(1, (self.out_features, -1)).index_select(1, outputs).flatten(1) for plane in tensors]
        return Weight(dataclasses.replace(self, out_features=len(outputs)), picked)

    def _planes(self, tensors: Sequence[Tensor]) -> gguf.Planes:
        layout = BLOCK_TYPES[self.kind][0]
        dtypes = {"d": torch.float16, "m": torch.float16, "scales": layout.scale_dtype}
        named = zip(layout.planes, tensors, strict=True)
        return gguf.Planes(layout, {name: plane.view(dtypes.get(name, torch.int32)) for name, plane in named})


def gguf_weight(kind: str, rows: Tensor) -> Weight:
    """From a file's bytes, uint8 `[out, bytes in a row]`."""
    layout, parts = BLOCK_TYPES[kind]
    blocks, rest = divmod(rows.shape[1], block_bytes := sum(parts.values()))
    if rest or not rows.numel():
        raise QtrainError(f"its rows of {rows.shape[1]} bytes are not whole {kind} blocks of {block_bytes}")
    form = Gguf(len(rows), blocks * layout.block_size, kind)

    pieces = []
    for piece in rows.split(max(1, _WEIGHTS_AT_ONCE // form.in_features)):
        fields = _read_fields(kind, piece.reshape(-1, block_bytes))
        pieces.append(planes_of(layout, {name: field.reshape(len(piece), -1).T for name, field in fields.items()}))
    return Weight(form, [torch.cat(plane, dim=1) for plane in zip(*pieces, strict=True)])


def with_codes(kind: str, rows: Tensor, codes: Tensor) -> Tensor:
    """A file's bytes with other `[out, in]` codes: the inverse of `gguf_weight`'s reading of them."""
    layout, sizes = BLOCK_TYPES[kind]
    blocks = rows.reshape(-1, sum(sizes.values())).to(codes.device, copy=True)
    parts = dict(zip(sizes, blocks.split(list(sizes.values()), dim=1), strict=True))
    for name, bits, field in _code_fields(layout, codes.view(-1, layout.block_size)):
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)[:, None]
        stored = (field.byte().unflatten(1, (-1, len(shifts), _runs(kind)[name])) << shifts).sum(2, dtype=torch.uint8)
        parts[name].copy_(stored.flatten(1) ^ (0x80 if kind == "Q8_0" else 0))
    return blocks.view_as(rows)


def _code_fields(layout: Layout, codes: Tensor) -> list[tuple[str, int, Tensor]]:
    """The planes that share the codes' bits: each one's name, width and part."""
    low = ("low", layout.low_bits, codes & (1 << layout.low_bits) - 1)
    return [low, ("high", layout.high_bits, codes >> layout.low_bits)] if layout.high_bits else [low]


def planes_of(layout: Layout, fields: dict[str, Tensor]) -> list[Tensor]:
    """From fields with a column for each output, and the codes still unpacked."""

    def plane(name: str) -> Tensor:
        if name in ("low", "high"):
            return pack(fields[name], getattr(layout, f"{name}_bits"))
        dense = fields[name].clone(memory_format=torch.contiguous_format)
        return dense.flatten().view(torch.int8).view(len(dense), -1)

    return [plane(name) for name in layout.planes]


def _runs(kind: str) -> dict[str, int]:
    """The bytes over which a file interleaves each part of its codes: see `_interleaved`."""
    return {"low": 64 if kind == "Q6_K" else 32, "high": 32} if kind.endswith("_K") else {"low": 16, "high": 1}


def _read_fields(kind: str, blocks: Tensor) -> dict[str, Tensor]:
    """Each plane's fields in the inputs' order, a row to a block."""
    layout, sizes = BLOCK_TYPES[kind]
    parts = dict(zip(sizes, blocks.split(list(sizes.values()), dim=1), strict=True))
    fields = {name: part.flatten().clone().view(torch.float16) for name, part in parts.items() if name in ("d", "m")}
    if not all(field.isfinite().all() for field in fields.values()):
        raise QtrainError("a block's scale is NaN or infinity; the file is damaged")
    if "m" in fields and "scales" in parts:
        fields["m"].neg_()  # these types subtract it

    runs = _runs(kind)
    fields["low"] = parts["low"] ^ 0x80 if kind == "Q8_0" else _interleaved(parts["low"], layout.low_bits, runs["low"])
    if "high" in parts:
        fields["high"] = _interleaved(parts["high"], layout.high_bits, runs["high"])
    return fields | ({"scales": _read_scales(kind, parts["scales"])} if "scales" in parts else {})


def _read_scales(kind: str, stored: Tensor) -> Tensor:
    """In bytes, a negative number wraps round to its two's complement."""
    if kind in ("Q2_K", "Q6_K"):
        return stored
    if kind == "Q3_K":
        return (_interleaved(stored[:, :8], 4, 8) | _interleaved(stored[:, 8:], 2, 4) << 4) - 32
    if kind == "IQ4_XS":
        return (_interleaved(stored[:, 2:], 4, 1) | _interleaved(stored[:, :2], 2, 1) << 4) - 32
    # The first four scales and mins are whole. The others have a nibble in the last bytes, and two bits above those.
    firsts, nibbles = stored[:, :8].unflatten(1, (2, 4)), _interleaved(stored[:, 8:], 4, 4).unflatten(1, (2, 4))
    scales, mins = torch.cat([firsts & 63, nibbles | firsts >> 6 << 4], dim=2).short().unbind(1)
    return scales | mins << 6


def _interleaved(stored: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives all their lowest fields, then all their next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=stored.device)[:, None]
    return (stored.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)
