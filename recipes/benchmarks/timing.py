"""Checks a kernel against its reference, and times it.

Calls rotate over several sets of tensors, so the cache cannot serve them, and replay in a CUDA graph, so Python's
time is left out. Shapes are those of Llama-3.1-8B with 8,192 tokens.
"""

import itertools
import json
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qtrain_kernels.runtime import references_only

TOKENS, HIDDEN, INTERMEDIATE, VOCABULARY = 8192, 4096, 14336, 128256
TENSOR_SETS, ROUNDS, REPEATS = 4, 5, 9


class Case(NamedTuple):
    name: str
    kernel: Callable[..., Any]
    make_arguments: Callable[[], tuple[Any, ...]]
    tolerance: float | None = None  # on each tensor's norm, where a long sum or a flipped code defeats `assert_close`
    reference: Callable[..., Any] | None = None  # by default the same operation, on its PyTorch reference


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def checked_tensors(case: Case) -> list[Tensor]:
    """Every argument and result, once they have been compared with the reference's."""
    touched = []
    for operation in (case.kernel, case.reference or references_only()(case.kernel)):
        torch.manual_seed(0)
        arguments = case.make_arguments()
        touched.append([leaf for leaf in tree_leaves((arguments, operation(*arguments))) if torch.is_tensor(leaf)])
    for actual, expected in zip(*touched, strict=True):
        if case.tolerance is None:
            torch.testing.assert_close(actual, expected)
        else:
            assert (actual.float() - expected.float()).norm() <= case.tolerance * expected.float().norm(), case.name
    return touched[0]


def seconds_per_call(
    work: Callable[..., Any], make_arguments: Callable[[], tuple[Any, ...]], sets: int = TENSOR_SETS
) -> float:
    argument_sets = [make_arguments() for _ in range(sets)]
    work(*argument_sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in argument_sets * ROUNDS:
            work(*arguments)
    return median_seconds(graph.replay) / (sets * ROUNDS)


def median_seconds(work: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    work()
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3


def copy_rate() -> float:
    source, target = normal(2**30), normal(2**30)
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source))


def print_rates(cases: Iterable[Case]) -> None:
    """Bytes are what the operation must read and write once."""
    copy = copy_rate()
    print(json.dumps({"device": torch.cuda.get_device_name(), "copy_tb_per_s": round(copy / 1e12, 2)}))
    for case in cases:
        size = sum(tensor.nbytes for tensor in checked_tensors(case))
        seconds = seconds_per_call(case.kernel, case.make_arguments)
        figures = {"microseconds": round(seconds * 1e6, 1), "of_copy": round(size / seconds / copy, 3)}
        print(json.dumps({"kernel": case.name, **figures}), flush=True)
