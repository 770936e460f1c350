"""Time the grouped matmuls of one layer's experts, beside `torch._grouped_mm` and a dense matmul of as many operations.

    python recipes/benchmarks/experts.py

The weights are `int4`, and the routing is random. Ours include the gather, LoRA's term, and any decoding and rounding;
the others multiply rows that are gathered already by weights in bfloat16. Each figure is both projections, forward.
"""

import json
from functools import partial

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from qtrain.formats.base import Dense
from qtrain.formats.stack import Stack, decode_stacks
from qtrain.layers.backends import Backend
from qtrain.layers.matmul import grouped
from qtrain.layers.matmul.eight_bit import EightBits, OutlierState
from qtrain_kernels.experts.routing import Routing, route
from random_models import random_stack
from random_weights import normal

# Experts, choices, hidden size and width.
SHAPES = {"qwen3-30b-a3b": (128, 8, 2048, 768), "gpt-oss-20b": (32, 4, 2880, 2880)}
TOLERANCE = {"int8": 0.02}


def microseconds(stack: Stack, x: Tensor, routing: Routing, gathers: bool) -> dict[str, float]:
    dense = decode_stacks([stack], x.dtype).contiguous()
    rows, ends = x[routing.tokens] if gathers else x, routing.bounds[1:].contiguous()
    low_rank = normal(len(rows), 16), normal(*dense.shape[:2], 16)
    expected = torch._grouped_mm(rows, dense.mT, ends).float() + torch._grouped_mm(low_rank[0], low_rank[1].mT, ends)

    def ours(way: grouped.Way, own: Stack = stack) -> Tensor:
        matmul = grouped.Grouped([own.format], [Backend()], routing.rows.shape[1], way, way)
        return matmul(own.tensors, grouped.Rows(x, routing, gathers, low_rank), backward=False)

    ways = {
        "bfloat16 weights": partial(ours, grouped.decoding_first, Stack(Dense(*dense.shape[1:]), [dense])),
        "decoding first": partial(ours, grouped.decoding_first),
        "decoding inside": partial(ours, grouped.decoding_inside),
        "int8": partial(ours, partial(grouped.in_8_bits, EightBits(torch.int8, x.dtype, OutlierState()))),
    }
    for name, way in [*ways.items()] * 2:  # 8 bits keep constants from their first call
        assert (way() - expected).norm() < TOLERANCE.get(name, 0.005) * expected.norm(), name
    ways["torch._grouped_mm"] = partial(torch._grouped_mm, rows, dense.mT, ends)
    ways["one dense matmul"] = partial(torch.mm, rows, dense[0].T)
    return {name: 1e3 * do_bench_cudagraph(way, rep=20, return_mode="median") for name, way in ways.items()}


def main() -> None:
    for name, (experts, choices, hidden, width) in SHAPES.items():
        first, last = (random_stack(experts, *shape, "gptq4-g32") for shape in [(2 * width, hidden), (hidden, width)])
        for tokens in (8192, 2048, 512, 1):
            routing, _ = route(torch.rand(tokens, experts, device="cuda").topk(choices).indices, experts)
            spread = microseconds(first, 50 * normal(tokens, hidden), routing, gathers=True)
            summed = microseconds(last, 50 * normal(tokens * choices, width), routing, gathers=False)
            times = {way: round(spread[way] + summed[way]) for way in spread}
            print(json.dumps({"shape": name, "tokens": tokens, "microseconds": times}), flush=True)


if __name__ == "__main__":
    main()
