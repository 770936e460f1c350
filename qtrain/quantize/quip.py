"""QuIP#: random orthogonal transforms make a weight look Gaussian, and it is then rounded to a lattice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtrain.checkpoints.quip_for_all import QuipForAllSettings
from qtrain.formats.quip import RESIDUAL_SCALES, side, split_width
from qtrain.formats.quip_grid import both_sides, nearest_residual
from qtrain.formats.quip_packing import pack
from qtrain.quantize.feedback import Feedback
from qtrain_kernels.feedback import round_in_steps
from qtrain_kernels.quip.codebook import look_up
from qtrain_kernels.quip.search import nearest

_GAINS = {2: 0.9, 3: 0.98, 4: 0.9}  # the root mean square of the values that are rounded


@dataclass(frozen=True)
class Quip:
    bits: int
    damping: float
    name = layout = "quip"
    side_file = "quantization_config.json"

    def to_config(self, dense_modules: list[str]) -> dict[str, Any]:
        return self.reader.to_config(dense_modules)

    @property
    def reader(self) -> QuipForAllSettings:
        """Random factors serve every width, and need no padding."""
        return QuipForAllSettings(self.bits, RESIDUAL_SCALES[self.bits], random_factors=True, per_channel=False)

    @property
    def multiples(self) -> tuple[int, int]:
        return 1, self.reader.input_multiple

    def quantize(self, weights: Sequence[Tensor], hessian: Tensor, random: torch.Generator) -> list[dict[str, Tensor]]:
        return [self._quantize(weight, hessian, random) for weight in weights]

    def _quantize(self, weight: Tensor, hessian: Tensor, random: torch.Generator) -> dict[str, Tensor]:
        transforms = (draw_transform(width, random, weight.device) for width in weight.shape)
        (out_signs, out_factor), (in_signs, in_factor) = transforms
        inputs, outputs = side(in_signs, len(in_signs), in_factor), side(out_signs, len(out_signs), out_factor)
        target = both_sides(weight, outputs, inputs)
        scale = (target.square().mean().sqrt() / _GAINS[self.bits]).half().clamp(min=2**-24)

        feedback = Feedback(target.div_(scale), both_sides(hessian, inputs, inputs), self.damping, 8)
        round_panel = partial(round_in_steps, step=8, nearest=self._nearest)
        main, residual = feedback.round(0, len(hessian), round_panel).permute(2, 1, 0)
        residual = None if self.bits == 2 else residual.to(torch.uint8) if self.bits == 3 else residual
        stored = {"Qidxs": pack(main, residual), "SU": in_signs, "SV": out_signs, "Wscale": scale}
        optional = {"had_left": in_factor, "had_right": out_factor, "weight": torch.zeros_like(scale)}
        return stored | {name: tensor for name, tensor in optional.items() if tensor is not None}

    def _nearest(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's main and residual code, as `[1, out, 2]`, and their values."""
        vectors = columns.T.contiguous()
        residual = main = nearest(vectors)
        values = look_up(main)
        if self.bits > 2:
            residual = nearest_residual((vectors - values) / RESIDUAL_SCALES[self.bits], self.bits)
            values.add_(look_up(residual), alpha=RESIDUAL_SCALES[self.bits])
        return torch.stack([main, residual], dim=1)[None], values.T


def draw_transform(
    width: int, random: torch.Generator, device: torch.device | None = None
) -> tuple[Tensor, Tensor | None]:
    """Signs, and a factor for the width's odd part, in float16 as they will be stored."""
    signs, order = 2 * torch.randint(2, (width,), generator=random) - 1, split_width(width)[0]
    factor = torch.nn.init.orthogonal_(torch.empty(order, order), generator=random)
    return signs.to(device, torch.float16), factor.to(device, torch.float16) if order > 1 else None
