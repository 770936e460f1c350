"""An embedding whose table stays in the host's memory. A batch reads few of its rows, and only those travel."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qtrain.engine.free_memory import is_integrated
from qtrain.fused.stock import plain_class
from qtrain.model_parts import ModelParts


class HostEmbedding(nn.Module):
    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.table = embedding.weight.detach().cpu()  # no Parameter, so `to` leaves it there
        # With no rows. transformers takes a model's device and dtype from its first parameter, which is this one.
        self.weight = nn.Parameter(embedding.weight[:0].clone(), requires_grad=False)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids.cpu(), self.table).to(self.weight)


def can_move_embedding(model: Any) -> bool:
    if is_integrated(model.device):  # the host's memory is the same
        return False
    parts = ModelParts.of(model)
    if parts.backbones[1:]:  # a wrapper may read the table itself
        return False
    embedding = parts.embedding
    if plain_class(embedding) is not nn.Embedding or embedding.weight.requires_grad:
        return False
    return all(embedding.weight is not weight for weight in parts.head.parameters())
