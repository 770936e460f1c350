"""The streams that work beside the current one: each copies, or decodes, while the layers multiply."""

from typing import Any

import torch

_streams: dict[tuple[torch.device, str], Any] = {}


def side_stream(device: torch.device, job: str) -> Any:
    if (device, job) not in _streams:
        _streams[device, job] = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
    return _streams[device, job]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def join_side_streams(device: torch.device) -> None:
    """A capture must end so, even if it fails. It may wait only for a stream that has waited for it."""
    current = torch.cuda.current_stream(device)
    for (home, _), stream in _streams.items():
        if home == device:
            stream.wait_stream(current)
            current.wait_stream(stream)
