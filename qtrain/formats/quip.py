"""QuIP#: lattice codes between two orthogonal transforms. `qtrain_kernels.quip` gives the layouts.

    W @ x = leave(Q @ enter(x, inputs), outputs)        W.T @ grad = leave(Q.T @ enter(grad, outputs), inputs)

Matmuls run that chain and never build `W`. Real numbers are held as the bits of float32, so that no cast rounds them,
and codes as bytes, since collectives have no 16-bit integers.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.formats.base import Format, NativeMatmul, Weight
from qtrain.formats.quip_grid import Lattice
from qtrain.formats.quip_matmul import times_codes
from qtrain_kernels.quip import codebook
from qtrain_kernels.quip.codebook import Codes
from qtrain_kernels.quip.hadamard import Side, leave, leave_reference

CODEBOOKS = {2: "E8P12", 3: "E8P12RVQ3B", 4: "E8P12RVQ4B"}
RESIDUAL_SCALES = {2: 0.0, 3: 1 / 2.04, 4: 1 / 3.45}  # the defaults


class Chain(NamedTuple):
    inputs: Side
    codes: Codes
    outputs: Side


@dataclass(frozen=True)
class Quip(Format):
    bits: int
    residual_scale: float
    has_in_factor: bool
    has_out_factor: bool
    per_channel: bool
    first_output: int = 0  # among the stored matrix's, which may serve several layers

    @property
    def name(self) -> str:
        return f"QuIP# {CODEBOOKS[self.bits]}"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        optional = {
            "residual_codes": self.bits > 2,
            "in_factor": self.has_in_factor,
            "out_factor": self.has_out_factor,
            "row_scales": self.per_channel,
        }
        return ("codes", "in_signs", "out_signs", *(name for name, is_stored in optional.items() if is_stored))

    @property
    def code_bits(self) -> int:
        return self.bits

    def chain(self, tensors: Sequence[Tensor]) -> Chain:
        stored = dict(zip(self.tensor_names, tensors, strict=True))
        main, residual = stored.pop("codes").view(torch.int16), stored.pop("residual_codes", None)
        if residual is not None and self.bits == 4:
            residual = residual.view(torch.int16)
        reals = {name: bits.view(torch.float32) for name, bits in stored.items()}
        return Chain(
            Side(reals["in_signs"], reals.get("in_factor"), None, self.in_features),
            Codes(main, residual, self.residual_scale, _code_scale(len(reals["in_signs"]))),
            Side(
                reals["out_signs"],
                reals.get("out_factor"),
                reals.get("row_scales"),
                self.out_features,
                self.first_output,
            ),
        )

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        inputs, codes, outputs = self.chain(tensors)
        codebook.decode((matrix := out.new_empty(codes.shape, dtype=torch.float32)).T, codes)
        leave_reference(matrix, inputs, matrix := matrix.new_empty(len(matrix), self.in_features))
        leave_reference(matrix.T, outputs, out)

    def grid(self, tensors: Sequence[Tensor]) -> Lattice:
        def store(main: Tensor, residual: Tensor | None) -> list[Tensor]:
            codes = [part.contiguous().view(torch.uint8) for part in (main, residual) if part is not None]
            return [codes[0], *tensors[1:3], *codes[1:], *tensors[2 + len(codes) :]]

        return Lattice(*self.chain(tensors), store)

    @property
    def native_matmul(self) -> NativeMatmul:
        return NativeMatmul(_matmul, _join_parts)

    def part(self, first_output: int, out_features: int) -> "Quip":
        return dataclasses.replace(self, first_output=first_output, out_features=out_features)


def quip_weight(inputs: Side, codes: Codes, outputs: Side) -> Weight:
    """Build a weight from a chain whose sizes agree. `codes.scale` may be any number."""
    gain = codes.scale / _code_scale(inputs.size)
    signs, row_scales = (
        (outputs.signs * gain, None) if outputs.scales is None else (outputs.signs, outputs.scales * gain)
    )
    packed = [part.contiguous().view(torch.uint8) for part in (codes.main, codes.residual) if part is not None]
    optional = [inputs.factor, outputs.factor, row_scales]
    reals = [real.contiguous().view(torch.int32) for real in (inputs.signs, signs, *optional) if real is not None]
    flags = [real is not None for real in optional]
    form = Quip(outputs.width, inputs.width, codes.bits, codes.residual_scale if codes.bits > 2 else 0.0, *flags)
    return Weight(form, [packed[0], *reals[:2], *packed[1:], *reals[2:]])


def codes_of(weight: Weight) -> tuple[Tensor, Tensor | None]:
    """The main and the residual ones."""
    assert isinstance(weight.format, Quip)
    return weight.format.chain(weight.tensors).codes[:2]


def side(signs: Tensor, size: int, factor: Tensor | None, scales: Tensor | None = None) -> Side:
    """`signs` has the layer's width, and `factor` is orthogonal."""
    scaled = None if factor is None else (factor.double() * math.sqrt(len(factor))).float()
    return Side(F.pad(signs.float(), (0, size - len(signs))), scaled, scales, len(signs))


def bits_of(codebook_name: object) -> int:
    for bits, name in CODEBOOKS.items():
        if name == codebook_name:
            return bits
    raise QtrainError(f"the codebook {codebook_name!r} is not supported; qtrain reads {', '.join(CODEBOOKS.values())}")


def split_width(width: int) -> tuple[int, int]:
    """Its odd part and its power of two."""
    return width // (width & -width), width & -width


def _matmul(
    x: Tensor, weight: Weight, backward: bool, addend: Tensor | None, out: Tensor | None, **options: Any
) -> Tensor:
    assert isinstance(weight.format, Quip)
    inputs, codes, outputs = weight.format.chain(weight.tensors)
    first, last = (outputs, inputs) if backward else (inputs, outputs)
    out = x.new_empty(len(x), last.width) if out is None else out  # first, or it would split the matrix's freed block
    leave(times_codes(x, first, codes, backward, **options), last, out, addend)
    return out


def _join_parts(weights: Sequence[Weight]) -> list[Weight]:
    """Neighbours that are consecutive parts of one stored matrix become one weight, so it is multiplied once."""
    joined = [weights[0]]
    for weight in weights[1:]:
        (last, last_tensors), (form, tensors) = joined[-1], weight
        if (
            isinstance(last, Quip)
            and isinstance(form, Quip)
            and tensors[0].is_set_to(last_tensors[0])
            and (last.first_output + last.out_features) % len(tensors[0]) == form.first_output
        ):
            joined[-1] = Weight(last.part(last.first_output, last.out_features + form.out_features), tensors)
        else:
            joined.append(weight)
    return joined


def _code_scale(size: int) -> float:
    """The codes' values are near 1, so their matmul with a row is sqrt(size) times as large and could overflow
    float16. A power of two undoes that and rounds nothing."""
    return 2.0 ** -(size.bit_length() // 2)
