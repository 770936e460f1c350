"""The rate of each kernel that streams products, as a share of a device copy's in the same run. One JSON line each.

python recipes/benchmarks/bandwidth.py
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qtrain_kernels.cross_entropy import LogitTransform, cross_entropy
from qtrain_kernels.eight_bit.glu import glu_and_quantize, glu_backward_and_quantize
from qtrain_kernels.eight_bit.norm import norm_and_quantize
from qtrain_kernels.eight_bit.outer import outer
from qtrain_kernels.eight_bit.quantize import OUTLIERS, Scheme, quantize
from qtrain_kernels.glu import ACTIVATIONS, glu, glu_backward
from qtrain_kernels.lora.backward import lora_backward
from qtrain_kernels.lora.glu import glu_and_shrink, glu_and_shrink_backward
from qtrain_kernels.rms_norm import rms_norm, rms_norm_backward
from qtrain_kernels.rope import RopeLayout, rope
from timing import HIDDEN, INTERMEDIATE, TOKENS, VOCABULARY, Case, normal, print_rates

RANK, PLAIN = 16, Scheme(torch.int8)
hidden, product, gate_up, shrunk = (partial(normal, TOKENS, n) for n in (HIDDEN, INTERMEDIATE, 2 * INTERMEDIATE, RANK))
A, B = partial(normal, RANK, INTERMEDIATE), partial(normal, INTERMEDIATE, RANK)


def scheme(width: int) -> Scheme:
    return PLAIN.with_outliers(torch.arange(OUTLIERS, device="cuda"), width)


def norm_arguments() -> tuple[object, ...]:
    return hidden(), hidden(), normal(HIDDEN), 1e-5, torch.bfloat16


def gemma_norm_cases(name: str, make_x: Callable[[], Tensor]) -> list[Case]:
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, None, weight, 1e-5, x.dtype, offset=1.0)[0]

    def backward_arguments() -> tuple[object, ...]:
        x = make_x()
        normed, _, inv_rms = rms_norm(x, None, None, 1e-5, x.dtype)
        return normed.normal_(), None, x, normal(x.shape[-1]), inv_rms.fill_(1)

    return [
        Case(f"RMSNorm of {name}", forward, lambda: (x := make_x(), normal(x.shape[-1]))),
        Case(f"RMSNorm of {name} backward", partial(rms_norm_backward, offset=1.0), backward_arguments),
    ]


def rope_case(name: str, heads: list[int], head_size: int, layout: RopeLayout) -> Case:
    def arguments() -> tuple[object, ...]:
        xs = normal(4, 2048, sum(heads), head_size).split(heads, dim=2)
        return *normal(2, 1, 2048, 2 * layout.pairs), xs, [x.new_empty(x.shape) for x in xs], layout, 2

    return Case(f"RoPE of {name}", rope, arguments)


def loss_case(name: str, transform: LogitTransform) -> Case:
    return Case(  # the logits are both read and written, since they become their gradient
        name,
        lambda logits, targets: (cross_entropy(logits, targets, transform), logits),
        lambda: (normal(2048, VOCABULARY), torch.randint(VOCABULARY, (2048,), device="cuda")),
    )


def glu_cases(f: str) -> list[Case]:
    return [
        Case(f"{f} GLU", glu, lambda: (gate_up(), f)),
        Case(f"{f} GLU backward", glu_backward, lambda: (product(), gate_up(), f)),  # `grad` is both read and written
        Case(f"{f} GLU and LoRA", glu_and_shrink, lambda: (gate_up(), A(), f), 0.005),
        Case(
            f"{f} GLU and LoRA backward",
            glu_and_shrink_backward,
            lambda: (product(), shrunk(), gate_up(), A(), f),
            0.005,
        ),
        Case(f"{f} GLU and quantize", glu_and_quantize, lambda: (gate_up(), f, scheme(INTERMEDIATE)), 0.01),
        Case(
            f"{f} GLU backward and quantize", glu_backward_and_quantize, lambda: (product(), gate_up(), f, PLAIN), 0.01
        ),
    ]


CASES = [
    Case("add and RMSNorm", rms_norm, norm_arguments),
    Case(
        "RMSNorm backward",
        rms_norm_backward,
        lambda: (hidden(), hidden(), hidden(), normal(HIDDEN), torch.ones(TOKENS, device="cuda")),
    ),
    *(case for K in (2560, 3840, 5376) for case in gemma_norm_cases(f"{K}", partial(normal, TOKENS, K))),
    *gemma_norm_cases("heads", lambda: normal(4, 2048, 32, 256)[:, :, :16].transpose(1, 2)),
    rope_case("Llama's q, k and v", [32, 8, 8], 128, RopeLayout(64, "halves", "halves", "shared")),
    rope_case("Gemma's q and k", [8, 4], 256, RopeLayout(128, "halves", "halves", "halves")),
    rope_case("a quarter of each head", [16, 4], 256, RopeLayout(32, "halves", "halves", "halves")),
    rope_case("adjacent pairs", [32, 2], 128, RopeLayout(32, "adjacent", "adjacent", "shared")),
    Case("LoRA's matmuls with a gradient", lora_backward, lambda: (product(), shrunk(), B()), 0.005),
    loss_case("cross entropy", LogitTransform()),
    loss_case("cross entropy with a soft cap", LogitTransform(cap=30.0)),
    Case("quantize", quantize, lambda: (hidden(), scheme(HIDDEN)), 0.01),
    Case("add, RMSNorm and quantize", norm_and_quantize, lambda: (*norm_arguments(), scheme(HIDDEN)), 0.01),
    Case(
        "LoRA's gradient from codes",
        outer,
        lambda: (normal(TOKENS, 2 * RANK), quantize(gate_up(), PLAIN), 2 * INTERMEDIATE),
        0.005,
    ),
    *(case for activation in ACTIVATIONS for case in glu_cases(activation)),
]

if __name__ == "__main__":
    print_rates(CASES)
