"""Each memory-bound kernel's rate, as a share of a device copy's in the same run. One JSON line each.

python kernels/bench/bandwidth.py
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from timing import HIDDEN, INTERMEDIATE, TOKENS, VOCABULARY, Case, normal, print_rates
from torch import Tensor

from qtrain_kernels import cross_entropy, grouped_int, lora_backward, rms_norm, rope, swiglu, swiglu_lora
from qtrain_kernels.bit_packing import word_count
from qtrain_kernels.eight_bit import cast, decode, norm, outer
from qtrain_kernels.eight_bit import swiglu as swiglu_8

RANK = 16
stream, activation = partial(normal, TOKENS, HIDDEN), partial(normal, TOKENS, INTERMEDIATE)
gate_up = partial(normal, TOKENS, 2 * INTERMEDIATE)


def packed_weight(bits: int, group_size: int, act_order: bool) -> grouped_int.GroupedCodes:
    K, N = HIDDEN, INTERMEDIATE
    words = torch.randint(-(2**31), 2**31 - 1, (word_count(K, bits), N), dtype=torch.int32, device="cuda")
    zeros = torch.randint(2**bits, (K // group_size, N), dtype=torch.uint8, device="cuda")
    groups = (torch.randperm(K, device="cuda") // group_size).int() if act_order else None
    return grouped_int.GroupedCodes(words, normal(*zeros.shape).half(), zeros, groups, bits, group_size)


def decode_case(bits: int, group_size: int, act_order: bool, backward: bool = False) -> Case:
    def scratch() -> Tensor:
        return normal(INTERMEDIATE, HIDDEN).T if backward else normal(HIDDEN, INTERMEDIATE)

    return Case(
        f"decode {bits}-bit, groups of {group_size}{', act-order' * act_order}{', for backward' * backward}",
        grouped_int.decode_triton,
        grouped_int.decode_reference,
        lambda: (scratch(), packed_weight(bits, group_size, act_order)),
    )


def decode_to_codes_case(name: str, module: ModuleType, make: Callable[[], Any], backward: bool) -> Case:
    scheme = cast.Scheme(torch.int8)
    if not backward:
        scheme = scheme.keeping(torch.arange(cast.KEPT, device="cuda"), HIDDEN)

    def rows_of(weight: Any) -> cast.Rotated:
        module.decode_reference(transposed := normal(HIDDEN, INTERMEDIATE), weight)
        return cast.cast_reference(transposed if backward else transposed.T, scheme)

    def arguments() -> tuple[Any, ...]:
        rows = rows_of(weight := make())
        return torch.empty_like(rows.codes, memory_format=torch.contiguous_format), rows.scales, weight

    def kernel(codes: Tensor, scales: Tensor, weight: Any) -> None:
        decoder = module.tile_decoder(weight)
        decode.decode_and_cast_tiles(codes, codes.shape[1], scales, decoder, scheme, torch.bfloat16, backward)

    def reference(codes: Tensor, scales: Tensor, weight: Any) -> None:
        codes.copy_(rows_of(weight).codes)

    return Case(f"decode {name} to int8{', transposed' * backward}", kernel, reference, arguments, 0.01)


def cases_in_16_bits() -> Iterator[Case]:
    four_bit = itertools.product([4], [128, 32], [False, True], [False, True])
    yield from itertools.starmap(decode_case, [*four_bit, (2, 64, False), (3, 128, False), (8, 128, False)])

    heads, table = partial(normal, 4, 2048, 32, 128), partial(normal, 1, 2048, 128)
    yield Case(
        "add and RMSNorm",
        rms_norm.rms_norm_triton,
        rms_norm.rms_norm_reference,
        lambda: (stream(), stream(), normal(HIDDEN), 1e-5, torch.bfloat16),
    )
    yield Case(
        "RMSNorm backward",
        rms_norm.rms_norm_backward_triton,
        rms_norm.rms_norm_backward_reference,
        lambda: (stream(), stream(), stream(), normal(HIDDEN), torch.ones(TOKENS, device="cuda")),
    )
    yield Case(
        "RoPE",
        lambda x, cos, sin: rope.rope_triton(x, cos, sin, torch.empty_like(x)),
        lambda x, cos, sin: rope.rope_reference(x, cos, sin, torch.empty_like(x)),
        lambda: (heads(), table(), table()),
    )
    yield Case("SwiGLU", swiglu.swiglu_triton, swiglu.swiglu_reference, lambda: (gate_up(),))
    yield Case(  # `grad` is also a result, so it counts as read and as written
        "SwiGLU backward",
        swiglu.swiglu_backward_triton,
        swiglu.swiglu_backward_reference,
        lambda: (activation(), gate_up()),
    )
    yield Case(
        "SwiGLU and LoRA",
        swiglu_lora.swiglu_and_down_triton,
        swiglu_lora.swiglu_and_down_reference,
        lambda: (gate_up(), normal(RANK, INTERMEDIATE)),
        0.005,
    )
    yield Case(
        "SwiGLU and LoRA backward",
        swiglu_lora.swiglu_and_down_backward_triton,
        swiglu_lora.swiglu_and_down_backward_reference,
        lambda: (activation(), normal(TOKENS, RANK), gate_up(), normal(RANK, INTERMEDIATE)),
        0.005,
    )
    yield Case(
        "LoRA's products with a gradient",
        lora_backward.lora_backward_triton,
        lora_backward.lora_backward_reference,
        lambda: (activation(), normal(TOKENS, RANK), normal(INTERMEDIATE, RANK)),
        0.005,
    )
    yield Case(  # so do the logits, which become their gradient
        "cross entropy",
        lambda logits, targets: (cross_entropy.cross_entropy_triton(logits, targets), logits),
        lambda logits, targets: (cross_entropy.cross_entropy_reference(logits, targets), logits),
        lambda: (normal(2048, VOCABULARY), torch.randint(VOCABULARY, (2048,), device="cuda")),
    )


def cases_in_8_bits() -> Iterator[Case]:
    plain = cast.Scheme(torch.int8)
    narrow, wide = (plain.keeping(torch.arange(cast.KEPT, device="cuda"), width) for width in (HIDDEN, INTERMEDIATE))
    for backward in (False, True):
        yield decode_to_codes_case("4-bit", grouped_int, partial(packed_weight, 4, 128, False), backward)
    yield Case("cast", cast.cast_triton, cast.cast_reference, lambda: (stream(), narrow), 0.01)
    yield Case(
        "add, RMSNorm and cast",
        norm.norm_and_cast_triton,
        norm.norm_and_cast_reference,
        lambda: (stream(), stream(), normal(HIDDEN), 1e-5, torch.bfloat16, narrow),
        0.01,
    )
    yield Case(
        "SwiGLU and cast",
        swiglu_8.swiglu_and_cast_triton,
        swiglu_8.swiglu_and_cast_reference,
        lambda: (gate_up(), wide),
        0.01,
    )
    yield Case(
        "SwiGLU backward and cast",
        swiglu_8.swiglu_backward_and_cast_triton,
        lambda grad, *rest: swiglu_8.swiglu_backward_and_cast_reference(grad.clone(), *rest),
        lambda: (activation(), gate_up(), plain),
        0.01,
    )
    yield Case(
        "LoRA's gradient from codes",
        outer.outer_of_codes_triton,
        outer.outer_of_codes_reference,
        lambda: (normal(TOKENS, 2 * RANK), cast.cast_triton(gate_up(), plain)),
        0.005,
    )


if __name__ == "__main__":
    print_rates(itertools.chain(cases_in_16_bits(), cases_in_8_bits()))
