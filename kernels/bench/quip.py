"""QuIP#'s kernels, each as a share of a device copy's rate in the same run. One JSON line each.

python kernels/bench/quip.py
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from timing import HIDDEN, INTERMEDIATE, TOKENS, Case, normal, print_rates
from torch import Tensor

from qtrain_kernels.few_rows import multiply_few_rows
from qtrain_kernels.quip import codebook, hadamard

INPUTS, OUTPUTS = 8192, 28672  # a 70B model's: the cache could serve an 8B one's codes
WIDTHS = {HIDDEN: 1, INTERMEDIATE: 7, INPUTS: 1, OUTPUTS: 7}  # each with the order of its factor
_ROUNDED_THRICE = 0.01  # the kernel rounds each of its products' operands, and the reference only its result


def random_side(width: int) -> hadamard.Side:
    order = WIDTHS[width]
    factor = torch.linalg.qr(torch.randn(order, order)).Q.contiguous().to("cuda") * order**0.5
    return hadamard.Side(normal(width).float().sign(), factor if order > 1 else None, None, width)


def random_codes(bits: int) -> codebook.Codes:
    main, residual = torch.randint(2**16, (2, OUTPUTS, INPUTS // 8), device="cuda")
    return codebook.Codes(main.short(), {2: None, 3: residual.byte(), 4: residual.short()}[bits], 0.3)


def transform_cases(width: int) -> Iterator[Case]:
    def arguments(*more: Any) -> tuple[Any, ...]:
        return normal(TOKENS, width), random_side(width), *more

    yield Case(f"enter, {width}", hadamard.enter_triton, hadamard.enter_reference, arguments, _ROUNDED_THRICE)
    yield Case(
        f"enter as int8, {width}",
        hadamard.enter_and_cast_triton,
        hadamard.enter_and_cast_reference,
        lambda: arguments(torch.int8),
        2 * _ROUNDED_THRICE,
    )
    yield Case(
        f"leave and add, {width}",
        hadamard.leave_triton,
        hadamard.leave_reference,
        lambda: arguments(normal(TOKENS, width), normal(TOKENS, width)),
        _ROUNDED_THRICE,
    )


def codebook_cases(bits: int) -> Iterator[Case]:
    def multiply_decoded(x: Tensor, codes: codebook.Codes) -> Tensor:
        codebook.decode_reference(transposed := normal(INPUTS, OUTPUTS), codes)
        return x @ transposed

    kernels = codebook.decode_triton, codebook.decode_reference
    yield Case(f"decode {bits}-bit", *kernels, lambda: (normal(OUTPUTS, INPUTS).T, random_codes(bits)))
    yield Case(
        f"one row times {bits}-bit",
        lambda x, codes: multiply_few_rows(x, codebook.tile_decoder(codes), OUTPUTS),
        multiply_decoded,
        lambda: (normal(1, INPUTS), random_codes(bits)),
        0.005,
    )


if __name__ == "__main__":
    print_rates(itertools.chain(*map(transform_cases, WIDTHS), *map(codebook_cases, (2, 3, 4))))
