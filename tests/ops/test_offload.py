from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from qtrain.ops import offload
from qtrain.ops.offload import ActivationOffload, pinned_bytes


@pytest.fixture
def pinned(device, monkeypatch):
    """The sizes of the host buffers that are made, with chunks of 256 bytes."""
    sizes, empty = [], torch.empty

    def noted(size, dtype, pin_memory):
        sizes.append(size)
        return empty(size, dtype=dtype, pin_memory=pin_memory and device.type == "cuda")

    monkeypatch.setattr(offload, "_CHUNK", 256)
    monkeypatch.setattr(torch, "empty", noted)
    if device.type == "cpu":
        monkeypatch.setattr(offload, "side_stream", mock.Mock())
        monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return sizes


def test_tensors_come_back_with_their_values_and_their_order_in_memory(pinned, device):
    x = torch.randn(3, 7, 20, device=device)
    tensors = [x, x[1:], x.bfloat16().transpose(0, 1), x[:1, :, :, None], x[0, 0, :3], x.transpose(0, 1)[..., 3:14]]
    fetched = ActivationOffload(device).offload(tensors).fetch()
    assert all(map(torch.equal, fetched, tensors))
    assert [each.stride() for each in fetched] == [torch.empty_like(each).stride() for each in tensors]
    assert sum(pinned) == sum(pinned_bytes(each.nbytes) for each in tensors)


def test_only_the_last_chunk_is_rounded_and_shorter_rows_use_the_same_buffers(pinned, device):
    host = ActivationOffload(device)
    for size in (2 * 256 + 50, 256 + 40, 2 * 256):
        x = torch.randint(256, (size,), dtype=torch.uint8, device=device)
        assert torch.equal(host.offload([x]).fetch()[0], x)
    assert pinned == [256, 256, 64]
