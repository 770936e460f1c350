"""The streams that work beside the current one: each copies, or decodes, while the layers multiply."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_streams: dict[tuple[torch.device, str], Any] = {}


def side_stream(device: torch.device, job: str) -> Any:
    if (device, job) not in _streams:
        _streams[device, job] = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
    return _streams[device, job]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def start_fetching(x: Tensor) -> Callable[[], Tensor]:
    """To the host. The function that gives it waits for none of the work that is queued from now on."""
    on_host = x.to("cpu", non_blocking=x.is_cuda)
    arrival = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def fetch() -> Tensor:
        if arrival:
            arrival.synchronize()
        return on_host

    return fetch


def join_side_streams(device: torch.device) -> None:
    """A capture must end so, even if it fails. It may wait only for a stream that has waited for it."""
    current = torch.cuda.current_stream(device)
    for (home, _), stream in _streams.items():
        if home == device:
            stream.wait_stream(current)
            current.wait_stream(stream)
