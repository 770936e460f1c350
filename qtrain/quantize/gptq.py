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
        order = self._order(importance, group_size) if self.act_order else torch.arange(inputs)
        feedback = Feedback(torch.cat(list(weights))[:, order], hessian[order[:, None], order], self.damping, step=1)
        costs = self._costs(feedback, importance[order] + self.damping * importance.mean())

        groups = []
        for first in range(0, inputs, group_size):
            last = min(first + group_size, inputs)
            scales, zeros = self._fit_grid(feedback.columns[first:last], costs[first:last])
            round_panel = partial(round_to_grid, scales=scales, zeros=zeros, bits=self.bits)
            groups.append((feedback.round(first, last, round_panel), scales, zeros))
        codes, scales, zeros = (torch.cat(parts) for parts in zip(*groups, strict=True))

        rank, widths = order.argsort(), [len(weight) for weight in weights]
        parts = (tensor.split(widths, dim=1) for tensor in (codes[rank], scales, zeros))
        write = partial(self._write, groups=rank // group_size)
        return [write(*part) for part in zip(*parts, strict=True)]

    def _order(self, importance: Tensor, group_size: int) -> Tensor:
        """Act-order takes the largest inputs first, while the most columns are left to make up for them."""
        return importance.argsort(descending=True, stable=True)

    def _costs(self, feedback: Feedback, importance: Tensor) -> Tensor:
        """What each column's error counts for, in choosing its group's range."""
        return importance

    def _write(self, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor) -> dict[str, Tensor]:
        return write_gptq(codes, scales, zeros, groups, self.bits, self.to_config([])["checkpoint_format"])

    def _fit_grid(self, columns: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's scale and zero point. Clipping a few values can buy finer steps for all the others."""
        low, high = columns.aminmax(dim=0, keepdim=True)
        grids = [scales_and_zeros(low * shrink, high * shrink, self.bits, self.symmetric) for shrink in _SHRINKS]
        errors = [costs @ (nearest_on_grid(columns, *grid, self.bits)[1] - columns).square_() for grid in grids]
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

    def _order(self, importance: Tensor, group_size: int) -> Tensor:
        """Groups stay whole. They go by their largest inputs, and within each the largest go first."""
        sizes, places = importance.reshape(-1, group_size).sort(descending=True, stable=True)
        groups = sizes[:, 0].argsort(descending=True, stable=True)
        return (groups[:, None] * group_size + places[groups]).flatten()

    def _costs(self, feedback: Feedback, importance: Tensor) -> Tensor:
        """Such a group mixes large inputs with small ones. Their sizes alone would fit its range to the few largest."""
        return feedback.costs

    def _write(self, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor) -> dict[str, Tensor]:
        turns = groups.view(len(scales), -1)[:, 0]  # at which each group was rounded
        return compressed_layer(pack(codes, self.bits), scales[turns], zeros[turns], len(codes), self.scheme)
