"""Integer codes with a scale and a zero point per group of inputs. `qtrain_kernels.grouped_int` gives the layout.

Scales are held as their raw bytes. Casts such as `model.half()`, and the mixed precision of FSDP and DeepSpeed,
convert every floating-point parameter and would round them.

Act-order's codes are sorted by group, so that a tile shares its scales: decoding scatters the rows back, and the
few-row matmul gathers its inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.formats.base import Format, Weight, require_finite
from qtrain.formats.grid import Grid, Levels
from qtrain_kernels import grouped_int
from qtrain_kernels.bit_packing import pack, reorder, unpack
from qtrain_kernels.decode import TileDecoder

_UNEVEN: dict[str, Any] = {"act_order": False, "is_uneven": True}


@dataclass(frozen=True)
class GroupedInt(Format):
    bits: int
    group_size: int
    scale_dtype: str
    act_order: bool = False
    is_uneven: bool = False  # no sorting would leave its groups of one size

    @property
    def name(self) -> str:
        groups = "per channel" if self.group_size == self.in_features else f"groups of {self.group_size}"
        return f"int{self.bits}, {'uneven groups' if self.is_uneven else groups}{', act-order' * self.act_order}"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return ("words", "scale_bytes", "zeros", *("order",) * self.act_order, *("g_idx",) * self.is_uneven)

    @property
    def code_bits(self) -> int:
        return self.bits

    @property
    def reorders_inputs(self) -> bool:
        return self.act_order

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        grouped_int.decode(out, self.codes(tensors))

    def tile_decoder(self, tensors: Sequence[Tensor]) -> TileDecoder:
        return grouped_int.tile_decoder(self.codes(tensors))

    def grid(self, tensors: Sequence[Tensor]) -> Grid:
        def store(codes: Tensor) -> list[Tensor]:
            return [pack(codes.T[tensors[3]] if self.act_order else codes.T, self.bits), *tensors[1:]]

        words, scales, zeros, groups = self.unsorted(tensors)
        codes, table = unpack(words, self.bits, self.in_features).T, torch.arange(2.0**self.bits, device=words.device)
        return Levels(codes, table, scales.T.float()[:, groups], store, zeros.T[:, groups])

    def recast(self, tensors: Sequence[Tensor], other: Format) -> Sequence[Tensor] | None:
        """Tools leave act-order out for an expert that calibration never reached."""
        if other == self:
            return tensors
        if other == replace(self, act_order=True) and not self.is_uneven:
            return [*tensors, torch.arange(self.in_features, dtype=torch.int32, device=tensors[0].device)]
        if isinstance(other, GroupedInt) and other == replace(self, group_size=other.group_size, **_UNEVEN):
            words, *_, groups = self.unsorted(tensors)
            return [words, *tensors[1:3], groups.int()]
        return None

    def codes(self, tensors: Sequence[Tensor]) -> grouped_int.GroupedCodes:
        words, scale_bytes, zeros = tensors[:3]
        scales = scale_bytes.view(getattr(torch, self.scale_dtype))
        order, groups = (tensors[3] if is_held else None for is_held in (self.act_order, self.is_uneven))
        return grouped_int.GroupedCodes(words, scales, zeros, groups, self.bits, self.group_size, order)

    def unsorted(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The words, scales, zeros and groups that the weight was built from."""
        words, scales, zeros, groups, _, _, order = self.codes(tensors)
        if groups is None:
            groups = torch.arange(self.in_features, device=words.device) // self.group_size
        if order is not None:
            rows = order.argsort()
            words, groups = reorder(words, self.bits, rows), groups[rows]
        return words, scales, zeros, groups


def grouped_int_weight(words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Weight:
    """Build a weight from tensors whose shapes agree. `zeros` are unpacked, true zero points."""
    if not scales.isfinite().all():
        raise QtrainError("scales holds NaN or infinity; the checkpoint is damaged")
    lowest, highest = (int(bound) for bound in groups.aminmax())
    if lowest < 0 or highest >= len(scales):
        raise QtrainError(f"g_idx runs from {lowest} to {highest}, but scales has groups 0 to {len(scales) - 1}")

    group_size = max(1, int((groups == 0).sum()))
    in_turn = torch.arange(len(groups), device=groups.device) // group_size
    sorted_groups, order = groups.long().sort(stable=True)
    is_uneven = not torch.equal(sorted_groups, in_turn)
    act_order = not is_uneven and not torch.equal(groups.long(), in_turn)

    tensors = [reorder(words, bits, order) if act_order else words, scales.contiguous().view(torch.uint8), zeros.byte()]
    if act_order or is_uneven:
        tensors.append((order if act_order else groups).int())
    scale_dtype = str(scales.dtype).removeprefix("torch.")
    form = GroupedInt(scales.shape[1], len(groups), bits, group_size, scale_dtype, act_order, is_uneven)
    return Weight(form, [tensor.contiguous() for tensor in tensors])


def words_of(weight: Weight) -> Tensor:
    """Those that it was built from."""
    assert isinstance(weight.format, GroupedInt)
    return weight.format.unsorted(weight.tensors)[0]


def round_to_nearest(dense: Tensor, bits: int, group_size: int) -> Weight:
    """Quantize an `[out, in]` weight, spreading the codes over each group's range. The last group may be short.

    Only correctly rounded operations are used, so every device gives the same bytes: an adapter trained on a GPU
    meets the same base when it is merged on a CPU.
    """
    require_finite(dense)
    out_features, in_features = dense.shape
    grouped = F.pad(dense.T.float(), (0, 0, 0, -in_features % group_size)).reshape(-1, group_size, out_features)

    scales, zeros = scales_and_zeros(grouped.amin(1), grouped.amax(1), bits)
    codes = (grouped / scales[:, None]).round_().add_(zeros[:, None]).clamp_(0, 2**bits - 1)

    words = pack(codes.flatten(0, 1)[:in_features].to(torch.uint8), bits)
    groups = torch.arange(in_features, device=dense.device) // group_size
    return grouped_int_weight(words, scales, zeros, groups, bits)


def scales_and_zeros(low: Tensor, high: Tensor, bits: int, symmetric: bool = False) -> tuple[Tensor, Tensor]:
    """The float16 steps and the zero points that spread the codes from `low` to `high`."""
    largest_code = 2**bits - 1
    # The range includes zero, or the zero point would not fit in a code.
    low, high = low.clamp(max=0), high.clamp(min=0)
    span = 2 * torch.maximum(high, -low) if symmetric else high - low
    scales = _float16_at_least(span * (1 / largest_code)).clamp(min=2**-24)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, largest_code)
    return scales, zeros


def _float16_at_least(values: Tensor) -> Tensor:
    """Round up: a scale that rounded down would clip its group, badly so among float16's subnormals."""
    nearest = values.half()
    return (nearest.view(torch.int16) + (nearest < values)).view(torch.float16)
