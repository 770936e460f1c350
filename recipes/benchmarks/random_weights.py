"""Random weights in each format, for the benchmarks.

They have the spread that transformers gives them: a GPU's speed depends on the values that it multiplies.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qtrain.formats.base import Weight
from qtrain.formats.block_fp8 import BlockFp8, round_to_fp8
from qtrain.formats.fp4 import fp4_weight
from qtrain.formats.gguf import BLOCK_TYPES, Gguf, planes_of
from qtrain.formats.grouped_int import grouped_int_weight, round_to_nearest
from qtrain.formats.nf4 import round_to_nf4
from qtrain.formats.quip import RESIDUAL_SCALES, quip_weight, side
from qtrain.quantize.quip import draw_transform
from qtrain_kernels.bit_packing import pack
from qtrain_kernels.block_fp8.decode import Fp8Blocks
from qtrain_kernels.fp4 import MX_GROUP, NV_GROUP
from qtrain_kernels.gguf import IQ4_VALUES
from qtrain_kernels.quip.codebook import Codes

SPREAD = 0.02


def normal(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=SPREAD)


def random_fp8(outputs: int, inputs: int) -> Fp8Blocks:
    return BlockFp8(outputs, inputs, 128, 128).blocks(round_to_fp8(normal(outputs, inputs)).tensors)


def _act_order(dense: Tensor) -> Weight:
    form, tensors = round_to_nearest(dense, bits=4, group_size=128)
    order = torch.randperm(form.in_features, dtype=torch.int32, device=dense.device)
    return Weight(replace(form, act_order=True), [*tensors, order])  # type: ignore[call-arg]


def _w8a8(dense: Tensor) -> Weight:
    scales = dense.abs().amax(1)[None] / 127
    codes = (dense.T.float() / scales).round_().clamp_(-127, 127).add_(128)
    groups = torch.zeros(len(codes), dtype=torch.int32, device=dense.device)
    return grouped_int_weight(pack(codes.byte(), 8), scales, torch.full_like(scales, 128), groups, 8)


def _fp4(dense: Tensor, group_size: int) -> Weight:
    scales = dense.float().unflatten(1, (-1, group_size)).abs().amax(2) / 6
    pairs = dense.new_zeros(len(dense), dense.shape[1] // 2, dtype=torch.uint8)
    if group_size == MX_GROUP:
        form, tensors = fp4_weight(pairs, (scales.log2().ceil() + 127).byte())
    else:
        form, tensors = fp4_weight(pairs, (scales * (divisor := 448 / scales.max())).to(torch.float8_e4m3fn), divisor)
    grid = form.grid(tensors)
    return Weight(form, grid.store(grid.nearest(dense.float()[..., None], grid.codes)))


def _random_quip(dense: Tensor, bits: int) -> Weight:
    """The codebook's values have a root mean square of 1.1."""
    rows, columns = dense.shape
    drawn = [draw_transform(width, torch.default_generator, dense.device) for width in (columns, rows)]
    inputs, outputs = (side(signs, len(signs), factor) for signs, factor in drawn)
    main, more = (torch.randint(2**16, (rows, columns // 8), device=dense.device).short() for _ in range(2))
    residual = {2: None, 3: more.byte(), 4: more}[bits]
    return quip_weight(inputs, Codes(main, residual, RESIDUAL_SCALES[bits], SPREAD / 1.1), outputs)


def _random_gguf(dense: Tensor, kind: str) -> Weight:
    """With steps of about the size that llama.cpp would choose."""
    (N, K), layout = dense.shape, BLOCK_TYPES[kind][0]
    largest = 2 ** (layout.low_bits + layout.high_bits) - 1
    # To the nearest level. Weights whose mean is off zero make a random model's gradient too unstable to check.
    even = [code - (layout.zero or largest / 2) for code in range(largest + 1)]
    levels = torch.tensor(IQ4_VALUES if layout.uses_table else even, dtype=torch.float32, device=dense.device)
    span = (levels[-1] - levels[0]).item()
    targets = dense.T.float().contiguous() * (span / 5 / SPREAD)
    codes = torch.bucketize(targets, (levels[:-1] + levels[1:]) / 2, out_int32=True).byte()
    scales = torch.randint(12, 15, (K // layout.group_size, N), dtype=layout.scale_dtype, device=dense.device)
    scales |= scales << layout.min_bits  # each min is its scale
    step = 5 * SPREAD / span / (13 if "scales" in layout.planes else 1)
    d = torch.full((K // layout.block_size, N), step, dtype=torch.float16, device=dense.device)
    low, high = codes & 2**layout.low_bits - 1, codes >> layout.low_bits
    fields = {"low": low, "high": high, "d": d, "m": -largest / 2 * d, "scales": scales}
    return Weight(Gguf(N, K, kind), planes_of(layout, fields))


# AWQ, AutoRound and compressed-tensors' W4A16 load into the same format as gptq4, W8A16 into that of gptq8,
# compressed-tensors' block FP8 into fp8's, and bitsandbytes' FP4 into nf4's.
BASES: dict[str, Callable[[Tensor], Weight]] = {
    **{f"gptq{bits}": partial(round_to_nearest, bits=bits, group_size=128) for bits in (4, 2, 3, 8)},
    "gptq4-g32": partial(round_to_nearest, bits=4, group_size=32),
    "gptq4-act-order": _act_order,
    "nf4": round_to_nf4,
    "fp8": round_to_fp8,
    "fp8-channel": lambda dense: round_to_fp8(dense, (1, dense.shape[1])),
    "w8a8": _w8a8,
    "nvfp4": partial(_fp4, group_size=NV_GROUP),
    "mxfp4": partial(_fp4, group_size=MX_GROUP),
    "gguf": partial(_random_gguf, kind="Q4_K"),
    **{kind: partial(_random_gguf, kind=kind) for kind in BLOCK_TYPES},
    **{f"quip{bits}": partial(_random_quip, bits=bits) for bits in (2, 3, 4)},
}
