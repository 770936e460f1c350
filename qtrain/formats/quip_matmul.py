"""Matmuls with QuIP# weights, which transform the rows and not the weight. Each weight has transforms of its own.

So a group cannot share a matmul. The last transform also adds LoRA's term. In 8 bits the first writes the codes, and
there are no outliers.
"""

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.matmul import matmul
from qtrain_kernels.eight_bit.quantize import Rotated, Scheme
from qtrain_kernels.few_rows import few_rows_matmul
from qtrain_kernels.quip import codebook, hadamard
from qtrain_kernels.quip.codebook import Codes
from qtrain_kernels.quip.hadamard import Side
from qtrain_kernels.runtime import uses_triton


def times_codes(
    x: Tensor, side: Side, codes: Codes, backward: bool, is_fused: bool, quant_dtype: torch.dtype | None
) -> Tensor:
    """The chain but for its last transform: `enter(x, side) @ Q.T`, or `@ Q` if `backward`."""
    if quant_dtype:
        return _times_codes_in_8_bits(x, side, codes, quant_dtype, backward)
    x = hadamard.enter(x, side)
    if is_fused and not backward and uses_triton(x.device):
        return few_rows_matmul(x, codebook.tile_decoder(codes), len(codes.main))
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
    return matmul(hadamard.enter_and_quantize(x, side, dtype), matrix, x.dtype)
