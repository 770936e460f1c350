"""Tokens that a run adds to its base's vocabulary. Their rows in the embedding and the head are the adapter's."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tokenizers import AddedToken
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qtrain.checkpoints.gguf_source import is_gguf
from qtrain.errors import QtrainError
from qtrain.layers.packed import Packed
from qtrain.model_parts import unwrapped
from qtrain.settings import TrainSettings

logger = logging.getLogger(__name__)

_MOST_WITHOUT_ROWS = 1024  # a base's tokenizer may have a few tokens past its tables, as Gemma 3 1B's has

Spellings = dict[int, list[int]]  # for each new token, those that its text was before


def add_tokens(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> Spellings:
    """They are no special tokens, so the data may spell them and an answer shows them."""
    pieces = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts}
    if old := [text for text, own in pieces.items() if len(own) == 1 and _decodes_to(tokenizer, own, text)]:
        logger.info(f"The tokenizer has {', '.join(old)} already.")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in pieces if text not in old])
    ids = tokenizer.get_vocab()
    if garbled := [text for text in pieces if text not in old and not _decodes_to(tokenizer, [ids[text]], text)]:
        raise QtrainError(
            f"new_tokens has {garbled[0]}, which this tokenizer would print as {tokenizer.decode([ids[garbled[0]]])}, "
            "since it takes some of those characters for bytes. Spell it without them"
        )
    return {ids[text]: own for text, own in pieces.items() if text not in old}


def _decodes_to(tokenizer: PreTrainedTokenizerBase, ids: list[int], text: str) -> bool:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)).strip() == text.strip()


def require_room_for_tokens(base: PreTrainedModel, settings: TrainSettings) -> None:
    if is_gguf(str(settings.model)):
        raise QtrainError("a GGUF file's vocabulary cannot take new_tokens; train over the original model")
    names = [path.rpartition(".")[2] for path, module in base.named_modules() if module in _tables(base)]
    if adapted := [name for name in names if name in settings.target_modules]:
        raise QtrainError(f"new_tokens need rows of their own, which LoRA on {adapted[0]} lacks; leave that layer out")


@torch.no_grad()
def give_rows(base: PreTrainedModel, spellings: Spellings) -> None:
    """Each starts as the mean of its spelling's."""
    if not spellings:
        return
    grow(base, max(spellings) + 1)
    for table in _tables(base):
        for token, pieces in spellings.items():
            table.weight[token] = table.weight[pieces or slice(None)].float().mean(0)


def grow_to_fit(base: PreTrainedModel, config: Any, weights: Mapping[str, Tensor]) -> None:
    """For an adapter that has rows for more tokens than its base: single ones, or whole tables."""
    size = unwrapped(base.get_input_embeddings()).weight.shape[0]
    rows = getattr(config, "trainable_token_indices", None) or []
    single = [token for own in (rows.values() if isinstance(rows, dict) else [rows]) for token in own]
    path = next(path for path, module in base.named_modules() if module is base.get_input_embeddings())
    whole = [len(table) for name, table in weights.items() if name.endswith(f"{path}.weight") and table.ndim == 2]
    last = [token + 1 for token in single if token < size + len(single) + _MOST_WITHOUT_ROWS]
    if (needed := max([size, *last, *whole])) > size:
        grow(base, needed)


@torch.no_grad()
def grow(base: PreTrainedModel, size: int) -> None:
    """With rows of zeros, so that any that the adapter lacks are the same at every load."""
    if any(isinstance(table, Packed) for table in _tables(base)):
        raise QtrainError("new tokens need a dense embedding and head, and this model's are quantized")
    if size <= (before := base.get_input_embeddings().num_embeddings):
        return
    shapes = {name: weight.shape for name, weight in base.named_parameters()}
    with torch.random.fork_rng([base.device] if base.device.type == "cuda" else []):
        base.resize_token_embeddings(size, mean_resizing=False)
    for name, weight in base.named_parameters():
        weight.requires_grad_(False)
        if weight.shape != shapes.get(name, weight.shape):
            weight[shapes[name][0] :] = 0
    for path, module in base.named_modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == before and "token" in path:
            raise QtrainError(f"new tokens need rows in {path} too, which transformers does not add")


def _tables(base: PreTrainedModel) -> list[Any]:
    return [base.get_input_embeddings(), base.get_output_embeddings()]
