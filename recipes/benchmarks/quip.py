"""QuIP#'s transforms, each as a share of a device copy's rate in the same run. One JSON line each.

python recipes/benchmarks/quip.py
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from qtrain_kernels.quip import hadamard
from timing import HIDDEN, INTERMEDIATE, TOKENS, Case, normal, print_rates

WIDTHS = {HIDDEN: 1, INTERMEDIATE: 7, 8192: 1, 28672: 7}  # of 8B and 70B models, with their factors' orders
_ROUNDED_THRICE = 0.01  # the kernel rounds each of its matmuls' operands, and the reference only its result


def random_side(width: int) -> hadamard.Side:
    order = WIDTHS[width]
    factor = torch.linalg.qr(torch.randn(order, order)).Q.contiguous().to("cuda") * order**0.5
    return hadamard.Side(normal(width).float().sign(), factor if order > 1 else None, None, width)


def transform_cases(width: int) -> Iterator[Case]:
    def arguments(*more: Any) -> tuple[Any, ...]:
        return normal(TOKENS, width), random_side(width), *more

    rows, as_int8 = partial(normal, TOKENS, width), partial(arguments, torch.int8)
    yield Case(f"enter, {width}", hadamard.enter, arguments, _ROUNDED_THRICE)
    yield Case(f"enter as int8, {width}", hadamard.enter_and_quantize, as_int8, 2 * _ROUNDED_THRICE)
    yield Case(f"leave and add, {width}", hadamard.leave, lambda: arguments(rows(), rows()), _ROUNDED_THRICE)


if __name__ == "__main__":
    print_rates(itertools.chain(*map(transform_cases, WIDTHS)))
