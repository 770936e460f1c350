"""A copy whose target is an address in the device's memory. So a CUDA graph can write somewhere else at each replay."""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.runtime import Index, Pointer, dispatch, jit, launch, tl
from qtrain_kernels.sizes import ceil_div

_BLOCK = 4096


def copy_to_address_reference(source: Tensor, address: Tensor) -> None:
    storage = torch._C._construct_storage_from_data_pointer(int(address), source.device, source.nbytes)
    source.new_empty(0).set_(storage).copy_(source.flatten())


@jit
def _copy_to_address_kernel(source_ptr: Pointer, address_ptr: Pointer, count: Index, BLOCK: tl.constexpr) -> None:
    target_ptr = tl.multiple_of(tl.load(address_ptr).to(source_ptr.dtype), 16)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target_ptr + index, tl.load(source_ptr + index, mask=index < count), mask=index < count)


@dispatch(copy_to_address_reference)
def copy_to_address(source: Tensor, address: Tensor) -> None:
    """`address` is one int64: a multiple of 16, where a contiguous tensor like `source` begins."""
    count = source.numel()
    launch(_copy_to_address_kernel, (ceil_div(count, _BLOCK),), source.contiguous(), address, count, _BLOCK)
