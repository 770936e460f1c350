"""A batch of whole sequences, made ready for the fused layers. Under sequence parallelism, this rank's part of it."""

from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.distributed.sequence import SequenceGroup
from qtrain.ops.attention import attend
from qtrain.ops.documents import Documents
from qtrain_kernels.cross_entropy import IGNORED

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels")


class ModelInputs(NamedTuple):
    hidden: Tensor  # the first layer's input
    layer_arguments: dict[str, Any]  # every layer's
    length: int  # of a whole row
    targets: Tensor | None  # what each position of `hidden` must predict
    target_count: Tensor | None  # in the whole batch

    @classmethod
    def start(cls, model: Any, split: SequenceGroup | None, documents: Documents, given: dict[str, Any]) -> Self:
        """`given` is the forward call's arguments. Positions and targets are worked out before rows are split."""
        backbone = model.model
        if split:
            split.require_same_batch({name: given.get(name) for name in _INPUTS})

        def own(whole: Tensor, filler: int = 0) -> Tensor:
            return split.part(whole, filler) if split else whole

        embedded, position_ids = given.get("inputs_embeds"), given.get("position_ids")
        hidden = backbone.embed_tokens(own(given["input_ids"])) if embedded is None else own(embedded)
        length = (given["input_ids"] if embedded is None else embedded).shape[1]
        if position_ids is None:
            position_ids = torch.arange(length, device=hidden.device)[None]
        # Of whole rows, since some kinds of scaling depend on the last position.
        rotation = tuple(map(own, backbone.rotary_emb(hidden, position_ids=position_ids)))
        attention = partial(attend, documents=documents)
        if split:
            attention = partial(split.attend, attention, length, model.training or torch.is_grad_enabled())
        arguments = {"position_embeddings": rotation, "attend": attention}
        if (targets := _targets(given, documents)) is None:
            return cls(hidden, arguments, length, None, None)
        targets = targets.to(hidden.device)
        return cls(hidden, arguments, length, own(targets, IGNORED), (targets != IGNORED).sum())


def _targets(given: dict[str, Any], documents: Documents) -> Tensor | None:
    """Nothing predicts the first token of a document."""
    if (labels := given.get("labels")) is None:
        return None
    if (shifted := given.get("shift_labels")) is not None:
        return shifted
    if documents.starts is not None:
        labels = labels.masked_fill(documents.starts.to(labels.device), IGNORED)
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)
