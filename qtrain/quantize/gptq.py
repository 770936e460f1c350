"""GPTQ: integer codes with a scale and a zero point for each group of inputs, rounded with error feedback."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtrain.checkpoints.compressed_layouts import PackedIntegers
from qtrain.checkpoints.compressed_tensors import CompressedTensorsSettings
from qtrain.checkpoints.compressed_writer import Scheme, Schemes, compressed_layer
from qtrain.checkpoints.gptq import GptqSettings, gptq_config, width_multiple
from qtrain.checkpoints.quantization import Quantization
from qtrain.formats.gptq import write_gptq
from qtrain.formats.grouped_int import scales_and_zeros
from qtrain.quantize.feedback import Feedback
from qtrain_kernels.bit_packing import pack
from qtrain_kernels.feedback import nearest_on_grid, round_to_grid

_SHRINKS = torch.linspace(1, 0.4, 13).tolist()


@dataclass(frozen=True)
class Gptq:
    """For GPTQ's own layout, in which a group is any inputs that are rounded one after another."""

    bits: int
    group_size: int  # -1 for all inputs
    act_order: bool
    symmetric: bool
    damping: float
    name = layout = "gptq"
    side_file = "quantize_config.json"

    def to_config(self, dense_modules: list[str]) -> dict[str, Any]:
        return gptq_config(self.bits, self.group_size, dense_modules, self.act_order, self.symmetric, self.damping)

    @property
    def reader(self) -> Quantization:
        return GptqSettings.parse(self.to_config([]))

    @property
    def multiples(self) -> tuple[int, int]:
        """Of outputs and inputs."""
        return width_multiple(self.bits), width_multiple(self.bits)

    def quantize(self, weights: Sequence[Tensor], hessian: Tensor, _: torch.Generator) -> list[dict[str, Tensor]]:
        """Rows are independent, so weights that share an input are rounded as one."""
        inputs, importance = len(hessian), hessian.diagonal()
        group_size = inputs if self.group_size < 0 else self.group_size
        # Act-order takes the largest inputs first, while the most columns are left to make up for them.
        order = importance.argsort(descending=True, stable=True) if self.act_order else torch.arange(inputs)
        feedback = Feedback(torch.cat(list(weights))[:, order], hessian[order[:, None], order], self.damping, step=1)
        importance = importance[order] + self.damping * importance.mean()
        codes, scales, zeros, groups = self._round(feedback, importance, order, group_size)

        rank, widths = order.argsort(), [len(weight) for weight in weights]
        parts = (tensor.split(widths, dim=1) for tensor in (codes[rank], scales, zeros))
        write = partial(self._write, groups=groups[rank])
        return [write(*part) for part in zip(*parts, strict=True)]

    def _round(self, feedback: Feedback, importance: Tensor, order: Tensor, group_size: int) -> tuple[Tensor, ...]:
        """The columns' codes, the groups' scales and zero points, and each column's group. A group's range is chosen
        when its turn comes, with the corrections so far."""
        groups = []
        for first in range(0, len(order), group_size):
            last = min(first + group_size, len(order))
            grid = self._fit_grid(feedback.columns[first:last], importance[first:last])
            by_column = (each.expand(last - first, -1) for each in grid)
            groups.append((feedback.round(first, last, partial(round_to_grid, bits=self.bits), *by_column), *grid))
        return *map(torch.cat, zip(*groups, strict=True)), torch.arange(len(order), device=order.device) // group_size

    def _write(self, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor) -> dict[str, Tensor]:
        return write_gptq(codes, scales, zeros, groups, self.bits, self.to_config([])["checkpoint_format"])

    def _fit_grid(self, columns: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's scale and zero point. Clipping a few values can buy finer steps for all the others."""
        low, high = columns.aminmax(dim=0, keepdim=True)
        grids = [scales_and_zeros(low * shrink, high * shrink, self.bits, self.symmetric) for shrink in _SHRINKS]
        errors = [importance @ (nearest_on_grid(columns, *grid, self.bits)[1] - columns).square_() for grid in grids]
        best = torch.stack(errors).argmin(0, keepdim=True)
        scales, zeros = (torch.cat(candidates).gather(0, best) for candidates in zip(*grids, strict=True))
        return scales, zeros


class CompressedGptq(Gptq):
    """For compressed-tensors' layout, in which a group is a run of neighbouring inputs, and all are of one size."""

    layout = "compressed-tensors"

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size, self.symmetric)

    def schemes(self, layers: Mapping[str, tuple[int, int] | None]) -> Schemes:
        return {name: self.scheme if shape else None for name, shape in layers.items()}

    @property
    def reader(self) -> Quantization:
        block = 1, self.group_size if self.group_size > 0 else None
        layout = PackedIntegers(self.bits, block, self.symmetric, act_order=False)
        return CompressedTensorsSettings((layout,), quantizes_attention=False)

    def _round(self, feedback: Feedback, importance: Tensor, order: Tensor, group_size: int) -> tuple[Tensor, ...]:
        """Act-order scatters such a group's turns, so its range is chosen before any."""
        if not self.act_order:
            return super()._round(feedback, importance, order, group_size)
        members, groups = order.argsort().view(-1, group_size), order // group_size
        grids = [self._fit_grid(feedback.columns[own], importance[own]) for own in members]
        scales, zeros = map(torch.cat, zip(*grids, strict=True))
        codes = feedback.round(0, len(order), partial(round_to_grid, bits=self.bits), scales[groups], zeros[groups])
        return codes, scales, zeros, groups

    def _write(self, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor) -> dict[str, Tensor]:
        return compressed_layer(pack(codes, self.bits), scales, zeros, len(codes), self.scheme)
