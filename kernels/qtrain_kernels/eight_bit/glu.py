"""The GLU and its backward pass, with their results quantized to 8 bits and never stored in 16."""

from __future__ import annotations

import torch
from torch import Tensor

from qtrain_kernels.eight_bit.quantize import (
    ORDER,
    WIDEST_TILE,
    Rotated,
    Scheme,
    hadamard,
    peak_bits,
    quantize,
    quantize_reference,
    quantize_rows,
    rotate,
    row_tiling,
    run_columns,
    scale_of,
    store_codes,
)
from qtrain_kernels.glu import factors_at, glu_backward, glu_backward_reference, glu_reference, product_at
from qtrain_kernels.runtime import Block, Index, Pointer, dispatch, gpu_info, jit, launch, tl


def glu_and_quantize_reference(gate_up: Tensor, activation: str, scheme: Scheme) -> Rotated:
    return quantize_reference(glu_reference(gate_up, activation), scheme)


def glu_backward_and_quantize_reference(grad: Tensor, gate_up: Tensor, activation: str, scheme: Scheme) -> Rotated:
    """The gradient of `gate_up`. It has no outliers. The kernel may overwrite `grad`."""
    return quantize_reference(glu_backward_reference(grad.clone(), gate_up, activation)[0], scheme)


@jit
def _read_silu(row_ptr: Pointer, k: Block, K: Index) -> Block:
    return product_at(row_ptr, 0, k, K, k < K, "silu")


@jit
def _read_gelu_tanh(row_ptr: Pointer, k: Block, K: Index) -> Block:
    return product_at(row_ptr, 0, k, K, k < K, "gelu_tanh")


@jit
def _read_gelu(row_ptr: Pointer, k: Block, K: Index) -> Block:
    return product_at(row_ptr, 0, k, K, k < K, "gelu")


_READERS = {"silu": _read_silu, "gelu_tanh": _read_gelu_tanh, "gelu": _read_gelu}


@jit
def _glu_backward_and_quantize_kernel(
    grad_ptr: Pointer,
    gate_up_ptr: Pointer,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    hadamard_ptr: Pointer,
    M: Index,
    K: Index,
    ACTIVATION: tl.constexpr,
    RUNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    k = run_columns(0, RUNS)
    for row in tl.range(tl.program_id(0), M, tl.num_programs(0), num_stages=STAGES):
        m = tl.cast(row, tl.int64)
        gate_offset, up_offset = 2 * m * K + k, (2 * m + 1) * K + k

        grad = tl.load(grad_ptr + m * K + k, mask=k < K, other=0.0).to(tl.float32)
        up, activated, slope = factors_at(gate_up_ptr + gate_offset, gate_up_ptr + up_offset, k < K, ACTIVATION)
        grad_gate = rotate(grad * up * slope, hadamard_ptr)
        grad_up = rotate(grad * activated, hadamard_ptr)

        scale = scale_of(tl.maximum(peak_bits(grad_gate), peak_bits(grad_up)), codes_ptr)
        tl.store(scales_ptr + m, scale)
        store_codes(codes_ptr + gate_offset, grad_gate, scale, k < K)
        store_codes(codes_ptr + up_offset, grad_up, scale, k < K)


@dispatch(glu_and_quantize_reference)
def glu_and_quantize(gate_up: Tensor, activation: str, scheme: Scheme) -> Rotated:
    return quantize_rows(gate_up, _READERS[activation], gate_up.shape[1] // 2, scheme)


@dispatch(glu_backward_and_quantize_reference)
def glu_backward_and_quantize(grad: Tensor, gate_up: Tensor, activation: str, scheme: Scheme) -> Rotated:
    assert scheme.channels is None
    M, K = grad.shape
    if K > WIDEST_TILE or K % ORDER:  # too wide for the registers, or a run would span both halves
        return quantize(glu_backward(grad, gate_up, activation)[0], scheme)

    grad, tiling = grad.contiguous(), row_tiling(K)
    # In 16 bits, a row of `grad` has the bytes of its codes, and is read whole before their scale is known.
    codes = grad.view(scheme.dtype) if grad.element_size() == 2 else grad.new_empty(M, 2 * K, dtype=scheme.dtype)
    out = Rotated(codes, grad.new_empty(M, dtype=torch.float32), None, scheme)
    tiling["num_warps"] *= 2  # it holds two tiles
    tensors = (grad, gate_up.contiguous(), out.codes, out.scales, hadamard(grad.device, gate_up.dtype))
    # The widest row fills a processor's registers, so the next one is fetched into shared memory, if that has room.
    gpu = gpu_info(grad.device)
    programs = min(M, gpu.processors * WIDEST_TILE // (tiling["RUNS"] * ORDER))
    stages = 2 if gpu.is_hopper and grad.element_size() == 2 else 1
    launch(_glu_backward_and_quantize_kernel, (programs,), *tensors, M, K, activation, STAGES=stages, **tiling)
    return out
