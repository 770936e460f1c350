"""Rounds many experts in one go, as one tall matrix. Each gets the bytes that it would get on its own.

Rounding a matrix takes a hundred launches and a few waits for the device, and a large model has ten thousand of them.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.formats.block_fp8 import round_to_fp8
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.formats.nf4 import nf4_weight, round_matrices, round_to_nf4
from qtrain.formats.stack import Stack
from qtrain_kernels.block_fp8.matmul import BLOCK


def stack_to_nearest(dense: Tensor, bits: int, group_size: int) -> Stack:
    """Of `[experts, out, in]`, as are the others."""
    return Stack.cut(round_to_nearest(dense.flatten(0, 1), bits, group_size), len(dense), axis=1)


def stack_to_fp8(dense: Tensor) -> Stack:
    count, outputs, _ = dense.shape
    padded = F.pad(dense, (0, 0, 0, -outputs % BLOCK))  # so that no block has rows of two experts
    form, (codes, scales) = Stack.cut(round_to_fp8(padded.flatten(0, 1), (BLOCK, BLOCK)), count, axis=0)
    return Stack(replace(form, out_features=outputs), [codes[:, :outputs].contiguous(), scales])


def stack_to_nf4(dense: Tensor) -> Stack:
    codes, table, scale_codes, block_size, nested = round_matrices(dense)
    if dense[0].numel() % block_size:  # in a tall matrix, blocks would run on into the next expert
        return Stack.of(list(map(round_to_nf4, dense)))
    tall = nf4_weight("nf4", codes.flatten(0, 1), table, scale_codes.flatten(), block_size)
    form, tensors = Stack.cut(tall, len(dense), axis=1)
    reals = [nested.table.repeat(len(dense), 1), nested.scales, nested.offset]
    form = replace(form, nested_span=nested.span)  # type: ignore[call-arg]
    return Stack(form, [*tensors, *(part.view(torch.int32) for part in reals)])
