"""The rate of each kernel that streams activations, as a share of a device copy's in the same run. One JSON line each.

python recipes/benchmarks/bandwidth.py
"""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from timing import HIDDEN, INTERMEDIATE, TOKENS, VOCABULARY, Case, normal, print_rates

from qtrain_kernels import cross_entropy, rms_norm, rope, swiglu
from qtrain_kernels.eight_bit import norm, outer, quantize
from qtrain_kernels.eight_bit import swiglu as swiglu_8
from qtrain_kernels.lora import backward as lora_backward
from qtrain_kernels.lora import swiglu as swiglu_lora

RANK = 16
residual, activation = partial(normal, TOKENS, HIDDEN), partial(normal, TOKENS, INTERMEDIATE)
gate_up = partial(normal, TOKENS, 2 * INTERMEDIATE)


def cases_in_16_bits() -> Iterator[Case]:
    heads, table = partial(normal, 4, 2048, 32, 128), partial(normal, 1, 2048, 128)
    yield Case(
        "add and RMSNorm",
        rms_norm.rms_norm_triton,
        rms_norm.rms_norm_reference,
        lambda: (residual(), residual(), normal(HIDDEN), 1e-5, torch.bfloat16),
    )
    yield Case(
        "RMSNorm backward",
        rms_norm.rms_norm_backward_triton,
        rms_norm.rms_norm_backward_reference,
        lambda: (residual(), residual(), residual(), normal(HIDDEN), torch.ones(TOKENS, device="cuda")),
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
        swiglu_lora.swiglu_and_shrink_triton,
        swiglu_lora.swiglu_and_shrink_reference,
        lambda: (gate_up(), normal(RANK, INTERMEDIATE)),
        0.005,
    )
    yield Case(
        "SwiGLU and LoRA backward",
        swiglu_lora.swiglu_and_shrink_backward_triton,
        swiglu_lora.swiglu_and_shrink_backward_reference,
        lambda: (activation(), normal(TOKENS, RANK), gate_up(), normal(RANK, INTERMEDIATE)),
        0.005,
    )
    yield Case(
        "LoRA's matmuls with a gradient",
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
    plain = quantize.Scheme(torch.int8)
    narrow, wide = (
        plain.with_outliers(torch.arange(quantize.OUTLIERS, device="cuda"), width) for width in (HIDDEN, INTERMEDIATE)
    )
    yield Case("quantize", quantize.quantize_triton, quantize.quantize_reference, lambda: (residual(), narrow), 0.01)
    yield Case(
        "add, RMSNorm and quantize",
        norm.norm_and_quantize_triton,
        norm.norm_and_quantize_reference,
        lambda: (residual(), residual(), normal(HIDDEN), 1e-5, torch.bfloat16, narrow),
        0.01,
    )
    yield Case(
        "SwiGLU and quantize",
        swiglu_8.swiglu_and_quantize_triton,
        swiglu_8.swiglu_and_quantize_reference,
        lambda: (gate_up(), wide),
        0.01,
    )
    yield Case(
        "SwiGLU backward and quantize",
        swiglu_8.swiglu_backward_and_quantize_triton,
        lambda grad, *rest: swiglu_8.swiglu_backward_and_quantize_reference(grad.clone(), *rest),
        lambda: (activation(), gate_up(), plain),
        0.01,
    )
    yield Case(
        "LoRA's gradient from codes",
        outer.outer_of_codes_triton,
        outer.outer_of_codes_reference,
        lambda: (normal(TOKENS, 2 * RANK), quantize.quantize_triton(gate_up(), plain)),
        0.005,
    )


if __name__ == "__main__":
    print_rates(itertools.chain(cases_in_16_bits(), cases_in_8_bits()))
