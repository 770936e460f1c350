"""One layer's decoding attention over a codebook cache, beside bfloat16 SDPA and beside decoding first.

    python recipes/benchmarks/kv_attention.py [--batch 8] [--tokens 32768]

The heads are Llama-3.1-8B's, and the codes are random, which is the worst case for the lookups. SDPA is the fastest of
its back ends, with the query heads either grouped or passed as tokens. One JSON line for each width.
"""

import argparse
import itertools
import json
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qtrain_kernels.kv.attention import Exact, attend, attend_reference, restore
from qtrain_kernels.kv.codes import Coded
from qtrain_kernels.kv.decode import decode
from qtrain_kernels.kv.rotation import Rotation
from timing import Case, checked_tensors, copy_rate, normal, seconds_per_call

QUERY_HEADS, HEADS, HEAD_SIZE, WINDOW, THETA = 32, 8, 128, 32, 500000.0
SCALE, SETS = HEAD_SIZE**-0.5, 2
BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)

Sdpa = Callable[[Tensor, Tensor, Tensor], Tensor]


def sdpa(backend: SDPBackend, as_tokens: bool, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    shaped = queries.unflatten(1, (HEADS, -1)) if as_tokens else queries[:, :, None]
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(shaped, keys, values, enable_gqa=not as_tokens).reshape(queries.shape)


def fastest_sdpa(batch: int, tokens: int) -> tuple[float, Sdpa]:
    def arguments() -> tuple[Tensor, ...]:
        return normal(batch, QUERY_HEADS, HEAD_SIZE), *normal(2, batch, HEADS, tokens, HEAD_SIZE)

    timed = []
    for backend, as_tokens in itertools.product(BACKENDS, (False, True)):
        try:
            with warnings.catch_warnings(action="ignore"):
                (way := partial(sdpa, backend, as_tokens))(*arguments())
        except RuntimeError:  # not every back end groups heads
            continue
        timed.append((seconds_per_call(way, arguments, SETS), way))
    return min(timed, key=lambda pair: pair[0])


def coded_arguments(batch: int, tokens: int, bits: int) -> tuple[Any, ...]:
    def coded() -> Coded:
        groups = HEAD_SIZE * bits // 8
        codes = torch.randint(256, (batch, HEADS, tokens, groups), dtype=torch.uint8, device="cuda")
        return Coded(codes, normal(HEADS, groups, 256, 8 // bits).half())

    frequencies = THETA ** -(torch.arange(0, HEAD_SIZE, 2, device="cuda") / HEAD_SIZE)
    rotation = Rotation(frequencies, torch.arange(tokens, dtype=torch.int32, device="cuda").repeat(batch, 1))
    keys, values = normal(2, batch, HEADS, 1 + WINDOW, HEAD_SIZE)
    exact = Exact(keys, values, torch.zeros(batch, dtype=torch.int32, device="cuda"))
    return normal(batch, QUERY_HEADS, HEAD_SIZE), coded(), coded(), rotation, exact, None, SCALE


def decode_both(_: Tensor, keys: Coded, values: Coded, rotation: Rotation, *rest: Any) -> tuple[Tensor, Tensor]:
    return decode(keys, torch.bfloat16, rotation), decode(values, torch.bfloat16)


def decode_then(attention: Sdpa, with_exact: bool, queries: Tensor, *rest: Any) -> Tensor:
    """It is checked with the exact tokens and timed without them, which favours it."""
    (keys, values), exact = decode_both(queries, *rest), rest[3]
    if with_exact:
        keys, values = restore(keys, exact.keys, exact.first), restore(values, exact.values, exact.first)
    return attention(queries, keys, values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32768)
    flags = parser.parse_args()
    copy, (dense, attention) = copy_rate(), fastest_sdpa(flags.batch, flags.tokens)
    print(json.dumps({"device": torch.cuda.get_device_name(), **vars(flags), "sdpa_us": round(dense * 1e6, 1)}))

    for bits in (4, 2, 1):
        arguments = partial(coded_arguments, flags.batch, flags.tokens, bits)
        for name, work in [("fused", attend), ("decode, then SDPA", partial(decode_then, attention, True))]:
            checked_tensors(Case(name, work, arguments, 0.01, attend_reference))
        works = attend, partial(decode_then, attention, False), decode_both
        fused, in_two, decoding = (seconds_per_call(work, arguments, SETS) for work in works)
        moved = 2 * flags.batch * flags.tokens * HEADS * HEAD_SIZE * (2 + bits / 8)
        times = {"fused_us": round(fused * 1e6, 1), "decode_then_sdpa_us": round(in_two * 1e6, 1)}
        ratios = {"against_sdpa": dense / fused, "against_decoding": in_two / fused}
        ratios["decode_of_copy"] = moved / decoding / copy
        print(json.dumps({"bits": bits, **times, **{name: round(x, 2) for name, x in ratios.items()}}), flush=True)


if __name__ == "__main__":
    main()
