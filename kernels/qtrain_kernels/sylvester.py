"""Sylvester's Hadamard matrices, whose orders are the powers of two and whose entries are 1 and -1."""

import functools

import torch
from torch import Tensor


@functools.cache
@torch.inference_mode(False)  # it outlives the call
def sylvester(order: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    matrix = torch.ones(1, 1, dtype=dtype, device="cpu")
    while len(matrix) < order:
        matrix = torch.cat([torch.cat([matrix, matrix], dim=1), torch.cat([matrix, -matrix], dim=1)])
    return matrix.to(device)
