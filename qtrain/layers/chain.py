"""Products with QuIP# weights, which transform the rows and not the weight. Each weight has transforms of its own."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qtrain.formats.base import Weight, decode_stacked, decode_transposed
from qtrain.formats.quip import Quip, join_parts
from qtrain_kernels.eight_bit.cast import Rotated, Scheme
from qtrain_kernels.eight_bit.gemm import multiply
from qtrain_kernels.few_rows import MOST_ROWS, multiply_few_rows
from qtrain_kernels.quip import codebook, hadamard
from qtrain_kernels.quip.codebook import Codes
from qtrain_kernels.quip.hadamard import Side
from qtrain_kernels.runtime import uses_triton


def chain_forward(
    x: Tensor, weights: Sequence[Weight], addend: Tensor | None = None, eight_bits: torch.dtype | None = None
) -> Tensor:
    """`x @ W.T + addend`, with the outputs side by side. `addend` is a row, or a matrix that is overwritten."""
    width = sum(weight.format.out_features for weight in weights)
    out = addend if addend is not None and addend.ndim == 2 else x.new_empty(len(x), width)
    for weight, columns in _with_columns(weights):
        _product(x, weight, out[:, columns], None if addend is None else addend[..., columns], eight_bits, False)
    return out


def chain_backward(
    grad: Tensor, weights: Sequence[Weight], addend: Tensor | None = None, eight_bits: torch.dtype | None = None
) -> Tensor:
    """`grad @ W + addend`, which overwrites `addend`."""
    out = grad.new_empty(len(grad), weights[0].format.in_features) if addend is None else addend
    for weight, columns in _with_columns(weights):
        _product(grad[:, columns], weight, out, addend, eight_bits, True)
        addend = out
    return out


def _with_columns(weights: Sequence[Weight]) -> Iterator[tuple[Weight, slice]]:
    first = 0
    for weight in join_parts(weights):
        yield weight, slice(first, first := first + weight.format.out_features)


def _product(
    x: Tensor, weight: Weight, out: Tensor, addend: Tensor | None, eight_bits: torch.dtype | None, backward: bool
) -> None:
    if not isinstance(weight.format, Quip):  # a member of the group that was left dense
        right = (decode_stacked if backward else decode_transposed)([weight], x.dtype)
        out.copy_(x @ right if addend is None else torch.addmm(addend, x, right))
        return

    inputs, codes, outputs = weight.format.chain(weight.tensors)
    first, last = (outputs, inputs) if backward else (inputs, outputs)
    if eight_bits:
        inner = _times_codes_in_8_bits(x, first, codes, eight_bits, backward)
    else:
        inner = _times_codes(hadamard.enter(x, first), codes, backward)
    hadamard.leave(inner, last, out, addend)


def _times_codes(x: Tensor, codes: Codes, backward: bool) -> Tensor:
    if not backward and len(x) <= MOST_ROWS and uses_triton(x.device):
        return multiply_few_rows(x, codebook.tile_decoder(codes), len(codes.main))
    codebook.decode((matrix := x.new_empty(codes.shape)).T, codes)
    right = matrix if backward else matrix.T
    return torch.mm(x, right, out=x.new_empty(len(x), right.shape[1]))  # with `out=`, autocast leaves the dtype alone


def _times_codes_in_8_bits(x: Tensor, side: Side, codes: Codes, dtype: torch.dtype, backward: bool) -> Tensor:
    """The transforms have spread the peaks of both operands already. At 2 bits the codes' values round exactly."""
    rows, columns = codes.shape[::-1] if backward else codes.shape
    steps = 4.0 if codes.residual is None else 127 / (codebook.LARGEST_VALUE * (1 + abs(codes.residual_scale)))
    matrix = Rotated.empty(x.new_empty(rows, 0), columns, Scheme(dtype), x.dtype)
    matrix.codes[:, columns:].zero_()
    matrix.scales.fill_(codes.scale / steps)
    codebook.decode(matrix.codes[:, :columns] if backward else matrix.codes[:, :columns].T, codes._replace(scale=steps))
    return multiply(hadamard.enter_and_cast(x, side, dtype), matrix, x.dtype)
