"""Lets a CUDA graph decode a weight while LoRA's many small kernels run, each of which leaves most of the GPU idle."""

from collections.abc import Callable
from typing import TypeVar

import torch

from qtrain.layers.streams import is_capturing, side_stream

Result = TypeVar("Result")


def on_side_stream(device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
    """Return a function that gives `work()`. Call it exactly once: it joins the side stream.

    Outside a graph there is no side stream, which would cost Python more time than it spared the GPU.
    """
    if not is_capturing(device):
        return work

    main, side = torch.cuda.current_stream(device), side_stream(device, "decoding")
    side.wait_stream(main)  # also for the last user of the memory that `work` will be given
    with torch.cuda.stream(side):
        pending = [work()]

    def join() -> Result:
        main.wait_stream(side)
        return pending.pop()

    return join
