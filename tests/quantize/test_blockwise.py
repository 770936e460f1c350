import pytest
import torch
from torch import nn

from qtrain import QtrainError
from qtrain.quantize.blockwise import Shell


class Block(nn.Module):
    def forward(self, hidden, skip):
        return hidden + skip


class Skipping(nn.Module):
    """Each block is also given the output of the one before the last."""

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(9, 4), nn.ModuleList(Block() for _ in range(3))

    def forward(self, input_ids, use_cache):
        skip = hidden = self.embedding(input_ids)
        for block in self.blocks:
            skip, hidden = hidden, block(hidden, skip)
        return hidden


@torch.no_grad()
def test_an_argument_that_is_made_from_a_blocks_output_is_refused():
    model, windows = Skipping(), torch.randint(9, (2, 5))
    shell = Shell(model, list(model.blocks), windows[0], torch.device("cpu"))
    with pytest.raises(QtrainError, match="more between its blocks"):
        shell.embed(windows)
