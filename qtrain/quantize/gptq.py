"""GPTQ: integer codes with a scale and a zero point for each group of inputs, rounded with error feedback."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtrain.checkpoints.gptq import GptqSettings, gptq_config, width_multiple
from qtrain.formats.gptq import write_gptq
from qtrain.formats.grouped_int import scales_and_zeros
from qtrain.quantize.feedback import Feedback
from qtrain_kernels.feedback import nearest_on_grid, round_to_grid

_SHRINKS = torch.linspace(1, 0.4, 13).tolist()


@dataclass(frozen=True)
class Gptq:
    bits: int
    group_size: int  # -1 for all inputs
    act_order: bool
    symmetric: bool
    damping: float
    side_file = "quantize_config.json"

    def to_config(self, dense_modules: list[str]) -> dict[str, Any]:
        return gptq_config(self.bits, self.group_size, dense_modules, self.act_order, self.symmetric, self.damping)

    @property
    def reader(self) -> GptqSettings:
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

        groups = []
        for first in range(0, inputs, group_size):
            last = min(first + group_size, inputs)
            scales, zeros = self._fit_grid(feedback.columns[first:last], importance[first:last])
            round_panel = partial(round_to_grid, scales=scales, zeros=zeros, bits=self.bits)
            groups.append((feedback.round(first, last, round_panel), scales, zeros))
        codes, scales, zeros = (torch.cat(parts) for parts in zip(*groups, strict=True))

        rank, widths = order.argsort(), [len(weight) for weight in weights]
        parts = (tensor.split(widths, dim=1) for tensor in (codes[rank], scales, zeros))
        layout = self.reader.checkpoint_format
        write = partial(write_gptq, g_idx=rank // group_size, bits=self.bits, checkpoint_format=layout)
        return [write(*part) for part in zip(*parts, strict=True)]

    def _fit_grid(self, columns: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's scale and zero point. Clipping a few values can buy finer steps for all the others."""
        low, high = columns.aminmax(dim=0, keepdim=True)
        grids = [scales_and_zeros(low * shrink, high * shrink, self.bits, self.symmetric) for shrink in _SHRINKS]
        errors = [importance @ (nearest_on_grid(columns, *grid, self.bits)[1] - columns).square_() for grid in grids]
        best = torch.stack(errors).argmin(0, keepdim=True)
        scales, zeros = (torch.cat(candidates).gather(0, best) for candidates in zip(*grids, strict=True))
        return scales, zeros
