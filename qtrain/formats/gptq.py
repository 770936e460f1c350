"""Reads GPTQ's tensors into the grouped-integer format, and writes them.

    qweight   int32 [K * bits / 32, N]   codes, packed along the inputs
    qzeros    int32 [G, N * bits / 32]   zero points, packed along the outputs
    scales    float [G, N]
    g_idx     int   [K]                  each input's group; shuffled under act-order

"gptq_v2" stores the zero points themselves and "gptq" (v1) stores them minus one. They are converted here, once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.formats.base import Weight
from qtrain.formats.grouped_int import grouped_int_weight
from qtrain_kernels.bit_packing import pack, unpack, word_count
from qtrain_kernels.sizes import ceil_div

BIT_WIDTHS = (2, 3, 4, 8)
CHECKPOINT_FORMATS = ("gptq", "gptq_v2")

# A 1 in every field. GPTQModel subtracts it from the whole word, so a zero point of 0 borrows from its neighbour,
# and only adding it back to the whole word restores both.
V1_WORD_OFFSETS = {2: (0x55555555,), 4: (0x11111111,), 8: (0x01010101,)}


def read_gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    g_idx: Tensor | None,
    bits: int,
    checkpoint_format: str,
    group_size: int | None = None,
) -> Weight:
    """`group_size` matters only where `g_idx` is absent and the last group is short."""
    if bits not in BIT_WIDTHS:
        raise QtrainError(f"GPTQ weights of {bits} bits are not supported; the widths are 2, 3, 4 and 8")
    if checkpoint_format not in CHECKPOINT_FORMATS:
        raise QtrainError(f"checkpoint_format is {checkpoint_format!r}; qtrain reads 'gptq' and 'gptq_v2'")
    _check_kinds(qweight, scales, qzeros)

    group_count, out_features = scales.shape
    if g_idx is None or g_idx.numel() == 0:
        g_idx = sequential_groups(len(qweight) * 32 // bits, group_count, group_size)
    if g_idx.ndim != 1 or g_idx.is_floating_point():
        raise QtrainError(f"g_idx must be a vector of integers, not {g_idx.dtype} of shape {list(g_idx.shape)}")
    layer = f"{len(g_idx)} inputs and {out_features} outputs at {bits} bits in {group_count} groups"
    _check_shape("qweight", qweight, [word_count(len(g_idx), bits), out_features], layer)
    _check_shape("qzeros", qzeros, [group_count, word_count(out_features, bits)], layer)

    zeros = zero_points(qzeros, bits, out_features, checkpoint_format)
    return grouped_int_weight(qweight, scales, zeros, g_idx.to(qweight.device), bits)


def write_gptq(
    codes: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor, bits: int, checkpoint_format: str
) -> dict[str, Tensor]:
    """From `[K, N]` codes and true zero points, which for "gptq" must be above 0."""
    fields = zeros.int() - int(checkpoint_format == "gptq")
    assert fields.min() >= 0
    return {"qweight": pack(codes, bits), "qzeros": pack(fields.T, bits).T, "scales": scales, "g_idx": g_idx.int()}


def zero_points(qzeros: Tensor, bits: int, out_features: int, checkpoint_format: str) -> Tensor:
    """The true zero points, `[G, N]`."""
    if checkpoint_format == "gptq_v2":
        return unpack(qzeros.T, bits, out_features).T
    if bits == 3:  # fields span words here, and writers subtract from each on its own
        return (unpack(qzeros.T, bits, out_features).T + 1) & 0b111
    return unpack(add_to_words(qzeros, V1_WORD_OFFSETS[bits]).T, bits, out_features).T


def add_to_words(words: Tensor, offsets: Sequence[int]) -> Tensor:
    """Add `offsets` modulo 2**32, repeating them along each row."""
    cycle = torch.tensor(offsets, dtype=torch.int64, device=words.device)
    return (words + cycle[torch.arange(words.shape[1], device=words.device) % len(offsets)]).int()


def sequential_groups(in_features: int, group_count: int, group_size: int | None) -> Tensor:
    if group_count == 1:
        group_size = in_features
    elif group_size is None and in_features % group_count == 0:
        group_size = in_features // group_count
    if group_size is None or group_size < 1 or ceil_div(in_features, group_size) != group_count:
        raise QtrainError(
            f"there is no g_idx, and group_size={group_size} does not cut {in_features} inputs "
            f"into the {group_count} groups that scales has"
        )
    return torch.arange(in_features) // group_size


def _check_kinds(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> None:
    floats = (torch.float16, torch.bfloat16, torch.float32)
    for name, tensor, dtypes in [
        ("qweight", qweight, (torch.int32,)),
        ("qzeros", qzeros, (torch.int32,)),
        ("scales", scales, floats),
    ]:
        if tensor.dtype not in dtypes:
            raise QtrainError(f"{name} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if tensor.ndim != 2 or tensor.numel() == 0:
            raise QtrainError(f"{name} has shape {list(tensor.shape)}, but must be a matrix")
    if scales.requires_grad:
        raise QtrainError("scales require a gradient, but a quantized weight is frozen; pass scales.detach()")


def _check_shape(name: str, tensor: Tensor, expected: list[int], layer: str) -> None:
    if list(tensor.shape) != expected:
        raise QtrainError(f"{name} has shape {list(tensor.shape)}, but g_idx and scales describe {layer}: {expected}")
