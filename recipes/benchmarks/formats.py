"""Every format's kernels on a weight of 14336 outputs and 4096 inputs. One JSON line each.

python recipes/benchmarks/formats.py [FORMAT ...]

Decoding is given as a share of a device copy's rate, and the few-row matmul as a multiple of bfloat16 cuBLAS's speed.
"""

import json
import sys
from typing import Any

import torch
from torch import Tensor

import random_weights
from qtrain.formats.base import Weight
from qtrain.formats.quip import Quip
from qtrain_kernels.decode import TileDecoder, decode_tiles
from qtrain_kernels.eight_bit import quantize
from qtrain_kernels.eight_bit.decode import decode_and_quantize_tiles
from qtrain_kernels.few_rows import few_rows_matmul
from qtrain_kernels.quip import codebook
from qtrain_kernels.runtime import references_only
from random_weights import BASES
from timing import HIDDEN, INTERMEDIATE, Case, checked_tensors, normal, print_rates, seconds_per_call

K, N = HIDDEN, INTERMEDIATE


def make(name: str) -> Weight:
    return BASES[name](random_weights.normal(N, K))


def decoder_of(weight: Weight) -> TileDecoder:
    """Of QuIP#, the matrix between its transforms, which quip.py times."""
    form, tensors = weight
    decoder = codebook.tile_decoder(form.chain(tensors).codes) if isinstance(form, Quip) else form.tile_decoder(tensors)
    assert decoder is not None
    return decoder


@references_only()
def decode_reference(out: Tensor, weight: Weight) -> None:
    form, tensors = weight
    if isinstance(form, Quip):
        codebook.decode(out, form.chain(tensors).codes)
    else:
        form.decode_into(out, tensors)


def decoded(weight: Weight) -> Tensor:
    decode_reference(transposed := normal(K, N), weight)
    return transposed


def decode_case(name: str, backward: bool) -> Case:
    def arguments() -> tuple[Any, ...]:
        is_stacked = not (weight := make(name)).format.reorders_inputs and backward  # as `decode_stacked` has it
        return normal(N, K).T if is_stacked else normal(K, N), weight

    title = f"decode {name}{', for backward' * backward}"
    return Case(title, lambda out, weight: decode_tiles(out, decoder_of(weight)), arguments, None, decode_reference)


def decode_to_codes_case(name: str, backward: bool) -> Case:
    scheme = quantize.Scheme(torch.int8)
    if not backward:
        scheme = scheme.with_outliers(torch.arange(quantize.OUTLIERS, device="cuda"), K)

    def rows_of(weight: Any) -> quantize.Rotated:
        return quantize.quantize_reference(decoded(weight) if backward else decoded(weight).T, scheme)

    def arguments() -> tuple[Any, ...]:
        rows = rows_of(weight := make(name))
        return torch.empty_like(rows.codes, memory_format=torch.contiguous_format), rows.scales, weight

    def kernel(codes: Tensor, scales: Tensor, weight: Any) -> None:
        decode_and_quantize_tiles(codes, codes.shape[1], scales, decoder_of(weight), scheme, torch.bfloat16, backward)

    def reference(codes: Tensor, scales: Tensor, weight: Any) -> None:
        codes.copy_(rows_of(weight).codes)

    return Case(f"decode {name} to int8{', for backward' * backward}", kernel, arguments, 0.01, reference)


def few_rows_case(name: str, rows: int) -> Case:
    def kernel(x: Tensor, weight: Any) -> Tensor:
        return few_rows_matmul(x, decoder_of(weight), N)

    return Case(name, kernel, lambda: (normal(rows, K), make(name)), 0.005, lambda x, weight: x @ decoded(weight))


def pytorch_int4_case(rows: int) -> Case:
    """Its weight is `(code - 8) * scale + offset`, in a layout of its own."""

    def arguments() -> tuple[Any, ...]:
        packed = torch._convert_weight_to_int4pack(torch.full((N, K // 2), 0x99, dtype=torch.uint8, device="cuda"), 8)
        return normal(rows, K), packed, 128, normal(K // 128, N, 2)

    def reference(x: Tensor, packed: Tensor, group_size: int, pairs: Tensor) -> Tensor:
        return x @ pairs.sum(2).repeat_interleave(group_size, dim=0)

    return Case("PyTorch's int4", torch._weight_int4pack_mm, arguments, 0.005, reference)


def print_few_rows(rows: int, names: list[str]) -> None:
    dense = seconds_per_call(torch.nn.functional.linear, lambda: (normal(rows, K), normal(N, K)))
    print(json.dumps({"matmul": "bfloat16 cuBLAS", "rows": rows, "microseconds": round(dense * 1e6, 1)}))
    for case in [pytorch_int4_case(rows), *(few_rows_case(name, rows) for name in names)]:
        checked_tensors(case)
        seconds = seconds_per_call(case.kernel, case.make_arguments, sets=10)
        figures = {"microseconds": round(seconds * 1e6, 1), "times_cublas": round(dense / seconds, 2)}
        print(json.dumps({"matmul": case.name, "rows": rows, **figures}), flush=True)


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in BASES]:
        sys.exit(f"{unknown[0]} is not among the formats: {' '.join(BASES)}")
    for rows in (1, 4, 8, 16):
        print_few_rows(rows, names if rows in (1, 16) else names[:1])
    print_rates(decode_case(name, backward) for name in names for backward in (False, True))
    rotated = [name for name in names if not name.startswith("quip")]  # QuIP# needs no rotation
    print_rates(decode_to_codes_case(name, backward) for name in rotated for backward in (False, True))


if __name__ == "__main__":
    main(sys.argv[1:] or [name for name in BASES if name != "gguf"])
