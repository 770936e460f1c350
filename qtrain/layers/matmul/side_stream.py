"""Lets a CUDA graph decode a weight while LoRA's many small kernels run, each of which leaves most of the GPU idle."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def beside(device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
    """Return a function that gives `work()`. Call it exactly once: it joins the branch.

    Outside a graph there is no branch, which would cost Python more time than it spared the GPU.
    """
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return work

    trunk, branch = torch.cuda.current_stream(device), _branch_stream(device)
    branch.wait_stream(trunk)  # also for the last user of the memory that `work` will be given
    with torch.cuda.stream(branch):
        pending = [work()]

    def join() -> Result:
        trunk.wait_stream(branch)
        return pending.pop()

    return join


@functools.cache
def _branch_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
