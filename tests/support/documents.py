import itertools

import torch

from qtrain.ops.documents import Documents


def documents_of(rows, device, for_a_graph=False):
    """From the lengths of each row's documents. A graph's are known only to the device, and end with empty ones."""
    lengths = list(itertools.chain(*rows))
    if for_a_graph:
        cu_seqlens = torch.tensor([0, *lengths, 0, 0], device=device).cumsum(0, dtype=torch.int32)
        return Documents.bounded(len(rows), sum(rows[0]), cu_seqlens)
    position_ids = torch.cat([torch.arange(length) for length in lengths]).view(len(rows), -1)
    return Documents.find(*position_ids.shape, position_ids.to(device), None)


def one_by_one(function, rows, *tensors):
    """`function` of each document's part of these `[B, S, ...]` tensors, put together again."""
    lengths = list(itertools.chain(*rows))
    parts = zip(*(tensor.flatten(0, 1).split(lengths) for tensor in tensors), strict=True)
    return torch.cat([function(*part) for part in parts]).unflatten(0, tensors[0].shape[:2])
