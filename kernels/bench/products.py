"""The 8-bit product's rate in TOP/s, beside cuBLAS's in the same run. One JSON line for each projection group.

    python kernels/bench/products.py

Ours also scales the sums, and adds the kept channels and LoRA's term. cuBLAS only multiplies.
"""

import json
from functools import partial
from typing import Any

import torch
from timing import HIDDEN, INTERMEDIATE, TOKENS, Case, checked_tensors, normal, seconds_per_call
from torch import Tensor

from qtrain_kernels.eight_bit.cast import KEPT, Scheme, cast
from qtrain_kernels.eight_bit.gemm import multiply_reference, multiply_triton

# Outputs, inputs, and the stacked adapters' rank.
GROUPS = {
    "q, k and v": (HIDDEN * 3 // 2, HIDDEN, 48),
    "o": (HIDDEN, HIDDEN, 16),
    "gate and up": (2 * INTERMEDIATE, HIDDEN, 32),
    "down": (HIDDEN, INTERMEDIATE, 16),
}


def dense_operands(N: int, K: int) -> tuple[Tensor, Tensor]:
    return normal(TOKENS, K), normal(N, K).T


def cast_operands(N: int, K: int, rank: int) -> tuple[Any, ...]:
    scheme = Scheme(torch.int8).keeping(torch.arange(KEPT, device="cuda"), K)
    x, w = (cast(normal(rows, K), scheme) for rows in (TOKENS, N))
    return x, w, torch.bfloat16, (normal(TOKENS, rank), normal(N, rank))


def main() -> None:
    for name, (N, K, rank) in GROUPS.items():
        operands = partial(cast_operands, N, K, rank)
        checked_tensors(Case(name, multiply_triton, multiply_reference, operands, tolerance=0.001))
        seconds = {
            "qtrain_int8": seconds_per_call(multiply_triton, operands),
            "cublas_int8": seconds_per_call(lambda x, w, *_: torch._int_mm(x.codes, w.codes.T), operands),
            "cublas_bf16": seconds_per_call(torch.mm, partial(dense_operands, N, K)),
        }
        rates = {way: round(2 * TOKENS * N * K / time / 1e12) for way, time in seconds.items()}
        print(json.dumps({"group": name, **rates}), flush=True)


if __name__ == "__main__":
    main()
