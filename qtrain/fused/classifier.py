"""A sequence classifier's forward. Its backbone starts the pass, and its head and loss stay transformers' own."""

from typing import Any

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.fused.swap import Forward, by_name


@torch.compiler.disable
def classifier_forward(model: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    given, pad = by_name(model, args, kwargs), model.config.get_text_config().pad_token_id
    if _scores_padding(given.get("input_ids"), given.get("attention_mask"), pad):
        raise QtrainError(
            f"a row would be scored at its padding. The config's pad_token_id is {pad}: set it to the tokenizer's, "
            "or with inputs_embeds pad on the left"
        )
    return stock_forward(*args, **kwargs)


def _scores_padding(ids: Tensor | None, mask: Any, pad: int | None) -> bool:
    """transformers takes each row's last token that is not `pad`, whatever the mask says. We may have dropped it."""
    if not (torch.is_tensor(mask) and mask.ndim == 2 and mask.numel()) or (ids is not None and ids.shape != mask.shape):
        return False
    columns = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    if ids is not None and pad is not None:
        columns = columns * (ids != pad).to(mask.device)
    return bool(((mask.gather(1, columns.argmax(1, keepdim=True))[:, 0] == 0) & (mask != 0).any(1)).any())
