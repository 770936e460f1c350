"""Every format's kernels on a weight of 14336 outputs and 4096 inputs. One JSON line each.

python kernels/bench/formats.py

Decoding is given as a share of a device copy's rate, the few-row product as a multiple of bfloat16 cuBLAS's speed, and
the native FP8 product in TFLOP/s.
"""

import json
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from bandwidth import decode_to_codes_case, packed_weight
from timing import HIDDEN, INTERMEDIATE, TOKENS, Case, checked_tensors, normal, print_rates, seconds_per_call
from torch import Tensor

from qtrain.formats.gguf import BLOCK_TYPES
from qtrain_kernels import gguf, grouped_int, nf4
from qtrain_kernels.bit_packing import pack
from qtrain_kernels.block_fp8 import decode as block_fp8
from qtrain_kernels.block_fp8 import product as fp8_product
from qtrain_kernels.few_rows import multiply_few_rows
from qtrain_kernels.quip import codebook

K, N = HIDDEN, INTERMEDIATE
uniform = partial(torch.rand, device="cuda")


class Stored(NamedTuple):
    module: ModuleType
    make: Callable[[], Any]


def random_fields(bits: int, shared: int = 1) -> Tensor:
    return torch.randint(2**bits, (K // shared, N), dtype=torch.int32, device="cuda")


def random_nf4() -> nf4.TableCodes:
    nested = nf4.Nested(uniform(256), uniform(N * K // 16384), uniform(1), 16384)
    return nf4.TableCodes(
        pack(random_fields(4), 4),
        tuple(value / 127 for value in gguf.IQ4_VALUES),
        random_fields(8, 64).byte(),
        64,
        nested,
    )


def random_fp8(outputs: int = N, inputs: int = K) -> block_fp8.Fp8Blocks:
    codes = (100 * normal(outputs, inputs)).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return block_fp8.Fp8Blocks(codes, uniform(outputs // 128, inputs // 128), 128, 128)


def random_gguf(layout: gguf.Layout) -> gguf.Planes:
    planes = {
        name: pack(random_fields(bits), bits) for name, bits in zip(("low", "high"), layout[2:4], strict=True) if bits
    }
    planes |= {name: normal(K // layout.block_size, N).half() for name in ("d", "m")}
    planes |= {"scales": random_fields(8, layout.group_size).mul_(257).to(layout.scale_dtype)}
    return gguf.Planes(layout, {name: planes[name] for name in layout.planes})


def random_codes(bits: int) -> codebook.Codes:
    main, residual = torch.randint(2**16, (2, N, K // 8), device="cuda")
    return codebook.Codes(main.short(), {2: None, 3: residual.byte(), 4: residual.short()}[bits], 0.3)


FORMATS = {
    "int4": Stored(grouped_int, partial(packed_weight, 4, 128, False)),
    "int4, groups of 32": Stored(grouped_int, partial(packed_weight, 4, 32, False)),
    "int4, act-order": Stored(grouped_int, partial(packed_weight, 4, 128, True)),
    **{f"int{bits}": Stored(grouped_int, partial(packed_weight, bits, 128, False)) for bits in (2, 3, 8)},
    "NF4": Stored(nf4, random_nf4),
    "FP8": Stored(block_fp8, random_fp8),
    **{kind: Stored(gguf, partial(random_gguf, layout)) for kind, (layout, _) in BLOCK_TYPES.items()},
    **{f"QuIP# {bits}-bit": Stored(codebook, partial(random_codes, bits)) for bits in (2, 3, 4)},
}


def decode_case(name: str, backward: bool) -> Case:
    module, make = FORMATS[name]

    def arguments() -> tuple[Any, ...]:
        return normal(N, K).T if backward else normal(K, N), make()

    return Case(f"decode {name}{', for backward' * backward}", module.decode_triton, module.decode_reference, arguments)


def few_rows_case(name: str, rows: int) -> Case:
    module, make = FORMATS[name]

    def reference(x: Tensor, weight: Any) -> Tensor:
        module.decode_reference(transposed := normal(K, N), weight)
        return x @ transposed

    def kernel(x: Tensor, weight: Any) -> Tensor:
        return multiply_few_rows(x, module.tile_decoder(weight), N)

    return Case(name, kernel, reference, lambda: (normal(rows, K), make()), 0.005)


def pytorch_int4_case(rows: int) -> Case:
    """Its weight is `(code - 8) * scale + offset`, in a layout of its own."""

    def arguments() -> tuple[Any, ...]:
        packed = torch._convert_weight_to_int4pack(torch.full((N, K // 2), 0x99, dtype=torch.uint8, device="cuda"), 8)
        return normal(rows, K), packed, 128, normal(K // 128, N, 2)

    def reference(x: Tensor, packed: Tensor, group_size: int, pairs: Tensor) -> Tensor:
        return x @ pairs.sum(2).repeat_interleave(group_size, dim=0)

    return Case("PyTorch's int4", torch._weight_int4pack_mm, reference, arguments, 0.005)


def print_few_rows(rows: int, names: list[str]) -> None:
    dense = seconds_per_call(torch.nn.functional.linear, lambda: (normal(rows, K), normal(N, K)))
    print(json.dumps({"product": "bfloat16 cuBLAS", "rows": rows, "microseconds": round(dense * 1e6, 1)}))
    for case in [pytorch_int4_case(rows), *(few_rows_case(name, rows) for name in names)]:
        checked_tensors(case)
        seconds = seconds_per_call(case.kernel, case.make_arguments, sets=10)
        figures = {"microseconds": round(seconds * 1e6, 1), "times_cublas": round(dense / seconds, 2)}
        print(json.dumps({"product": case.name, "rows": rows, **figures}), flush=True)


def print_fp8_product(outputs: int, inputs: int, backward: bool) -> None:
    """With the rounding of the rows, and for the backward product the transposing of the weight."""

    def arguments() -> tuple[Any, ...]:
        return normal(TOKENS, outputs if backward else inputs), random_fp8(outputs, inputs), backward

    case = Case("FP8", fp8_product.multiply_natively, fp8_product.multiply_reference, arguments, 0.005)
    checked_tensors(case)
    rate = round(2 * TOKENS * outputs * inputs / seconds_per_call(case.kernel, arguments) / 1e12)
    print(json.dumps({"product": f"FP8 {outputs}x{inputs}{', backward' * backward}", "tflop_per_s": rate}), flush=True)


if __name__ == "__main__":
    for rows in (1, 4, 8, 16):
        print_few_rows(rows, list(FORMATS) if rows in (1, 16) else ["int4"])
    for shape in [(N, K), (K, N)]:
        print_fp8_product(*shape, backward=False)
        print_fp8_product(*shape, backward=True)
    print_rates(decode_case(name, backward) for name in FORMATS for backward in (False, True))
    rotated = [name for name, stored in FORMATS.items() if stored.module is not codebook]  # QuIP# needs no rotation
    print_rates(decode_to_codes_case(name, *FORMATS[name], backward) for name in rotated for backward in (False, True))
