"""Each memory-bound kernel's rate, as a share of a device copy's in the same run. One JSON line each.

    python kernels/bench/bandwidth.py

Shapes are those of Llama-3.1-8B with 8,192 tokens. A result is checked against its reference before it is timed.
Calls rotate over several sets of tensors, so the cache cannot serve them, and replay in a CUDA graph, so Python's
time is left out. Bytes are what the operation must read and write once.
"""

import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qtrain_kernels import cross_entropy, grouped_int, rms_norm, rope, swiglu
from qtrain_kernels.bit_packing import word_count

TOKENS, HIDDEN, INTERMEDIATE, VOCABULARY = 8192, 4096, 14336, 128256
TENSOR_SETS, ROUNDS, REPEATS = 4, 5, 9


class Case(NamedTuple):
    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    make_arguments: Callable[[], tuple[Any, ...]]
    rewritten_bytes: int = 0  # of an argument that is both read and written


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def decode_arguments(bits: int, group_size: int, act_order: bool) -> tuple[Any, ...]:
    K, N = HIDDEN, INTERMEDIATE
    words = torch.randint(-(2**31), 2**31 - 1, (word_count(K, bits), N), dtype=torch.int32, device="cuda")
    zeros = torch.randint(2**bits, (K // group_size, N), dtype=torch.uint8, device="cuda")
    groups = (torch.randperm(K, device="cuda") // group_size).int() if act_order else None
    return normal(K, N), grouped_int.GroupedCodes(words, normal(*zeros.shape).half(), zeros, groups, bits, group_size)


def cases() -> Iterator[Case]:
    four_bit = itertools.product([4], [128, 32], [False, True])
    for bits, size, act_order in [*four_bit, (2, 64, False), (3, 128, False), (8, 128, False)]:
        name = f"decode {bits}-bit, groups of {size}{', act-order' * act_order}"
        arguments = partial(decode_arguments, bits, size, act_order)
        yield Case(name, grouped_int.decode_triton, grouped_int.decode_reference, arguments)

    stream, activation = partial(normal, TOKENS, HIDDEN), partial(normal, TOKENS, INTERMEDIATE)
    gate_up, table = partial(normal, TOKENS, 2 * INTERMEDIATE), partial(normal, 1, 2048, 128)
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
    yield Case("RoPE", rope.rope_triton, rope.rope_reference, lambda: (normal(4, 2048, 32, 128), table(), table()))
    yield Case("SwiGLU", swiglu.swiglu_triton, swiglu.swiglu_reference, lambda: (gate_up(),))
    yield Case(
        "SwiGLU backward",
        swiglu.swiglu_backward_triton,
        swiglu.swiglu_backward_reference,
        lambda: (activation(), gate_up()),
    )
    yield Case(
        "cross entropy",
        cross_entropy.cross_entropy_triton,
        cross_entropy.cross_entropy_reference,
        lambda: (normal(2048, VOCABULARY), torch.randint(VOCABULARY, (2048,), device="cuda")),
        rewritten_bytes=2048 * VOCABULARY * 2,
    )


def checked_bytes(case: Case) -> int:
    """Compare every argument and result with the reference's, and count their bytes."""
    touched = []
    for operation in (case.kernel, case.reference):
        torch.manual_seed(0)
        arguments = case.make_arguments()
        touched.append([leaf for leaf in tree_leaves((arguments, operation(*arguments))) if torch.is_tensor(leaf)])
    torch.testing.assert_close(touched[0], touched[1])
    return sum(tensor.nbytes for tensor in touched[0]) + case.rewritten_bytes


def seconds_per_call(case: Case) -> float:
    argument_sets = [case.make_arguments() for _ in range(TENSOR_SETS)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in argument_sets * ROUNDS:
            case.kernel(*arguments)
    return median_seconds(graph.replay) / (TENSOR_SETS * ROUNDS)


def copy_rate() -> float:
    source, target = normal(2**30), normal(2**30)
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source))


def median_seconds(work: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    work()
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3


def main() -> None:
    copy = copy_rate()
    print(json.dumps({"device": torch.cuda.get_device_name(), "copy_tb_per_s": round(copy / 1e12, 2)}))
    for case in cases():
        size, seconds = checked_bytes(case), seconds_per_call(case)
        figures = {"microseconds": round(seconds * 1e6, 1), "of_copy": round(size / seconds / copy, 3)}
        print(json.dumps({"kernel": case.name, **figures}), flush=True)


if __name__ == "__main__":
    main()
