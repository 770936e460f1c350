import pytest
import torch

from qtrain.formats.fp4 import fp4_weight
from support.packed import fp4_values


@pytest.mark.parametrize("direction", [1, -1])
def test_each_values_neighbour_is_the_very_next_one(direction, device):
    codes, scale = torch.arange(16)[None], torch.full((1, 1), 127, dtype=torch.uint8)
    form, tensors = fp4_weight((codes[:, ::2] + 16 * codes[:, 1::2]).byte(), scale).to(device)
    grid, values = form.grid(tensors), fp4_values(codes)[0].tolist()
    found, _ = grid.neighbours(grid.codes, torch.full((1, 16, 1), float(direction), device=device))
    levels = sorted(set(values))
    expected = [levels[min(max(levels.index(value) + direction, 0), len(levels) - 1)] for value in values]
    assert grid.values(found).flatten().tolist() == expected
