"""The 8-bit matmuls' rates in TOP/s. One JSON line each.

    python recipes/benchmarks/matmuls.py

Our int8 matmul also scales the sums, and adds the outlier channels and LoRA's term; cuBLAS's only multiplies. The
native FP8 matmul also rounds its rows, and in the backward pass transposes the weight.
"""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtrain_kernels.block_fp8 import matmul as fp8
from qtrain_kernels.eight_bit.matmul import matmul
from qtrain_kernels.eight_bit.quantize import OUTLIERS, Scheme, quantize
from random_weights import random_fp8
from timing import HIDDEN, INTERMEDIATE, TOKENS, Case, checked_tensors, normal, seconds_per_call

# Outputs, inputs, and the stacked adapters' rank.
GROUPS = {
    "q, k and v": (HIDDEN * 3 // 2, HIDDEN, 48),
    "o": (HIDDEN, HIDDEN, 16),
    "gate and up": (2 * INTERMEDIATE, HIDDEN, 32),
    "down": (HIDDEN, INTERMEDIATE, 16),
}


def dense_operands(N: int, K: int) -> tuple[Tensor, Tensor]:
    return normal(TOKENS, K), normal(N, K).T


def quantized_operands(N: int, K: int, rank: int) -> tuple[Any, ...]:
    scheme = Scheme(torch.int8).with_outliers(torch.arange(OUTLIERS, device="cuda"), K)
    x, w = (quantize(normal(rows, K), scheme) for rows in (TOKENS, N))
    return x, w, torch.bfloat16, (normal(TOKENS, rank), normal(N, rank))


def print_fp8_matmul(N: int, K: int, backward: bool) -> None:
    def arguments() -> tuple[Any, ...]:
        return normal(TOKENS, N if backward else K), random_fp8(N, K), backward

    checked_tensors(Case("FP8", fp8.matmul, arguments, 0.005))
    rate = round(2 * TOKENS * N * K / seconds_per_call(fp8.matmul, arguments) / 1e12)
    print(json.dumps({"matmul": f"FP8 {N}x{K}{', backward' * backward}", "tflop_per_s": rate}), flush=True)


def main() -> None:
    for N, K in [(INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]:
        print_fp8_matmul(N, K, backward=False)
        print_fp8_matmul(N, K, backward=True)
    for name, (N, K, rank) in GROUPS.items():
        operands = partial(quantized_operands, N, K, rank)
        checked_tensors(Case(name, matmul, operands, tolerance=0.001))
        seconds = {
            "qtrain_int8": seconds_per_call(matmul, operands),
            "cublas_int8": seconds_per_call(lambda x, w, *_: torch._int_mm(x.codes, w.codes.T), operands),
            "cublas_bf16": seconds_per_call(torch.mm, partial(dense_operands, N, K)),
        }
        rates = {way: round(2 * TOKENS * N * K / time / 1e12) for way, time in seconds.items()}
        print(json.dumps({"group": name, **rates}), flush=True)


if __name__ == "__main__":
    main()
