"""Held-out loss and sample answers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from qtrain.fused.optimize import is_optimized, language_model_of
from qtrain.training.data.batches import Batching
from qtrain.training.data.encoding import Example


def summed_loss(model: nn.Module, examples: Sequence[Example], batching: Batching) -> Tensor:
    """Over this rank's share of the examples' targets."""
    device = language_model_of(model).device
    options = {"logits_to_keep": 1} if is_optimized(model) else {}  # the fused loss does without them
    total = torch.zeros((), dtype=torch.float64, device=device)
    with _evaluating(model):
        for rows in batching.arrange(examples):
            for batch in batching.step(rows).batches:
                total += model(**batch.on(device), use_cache=False, **options).loss.double() * batch.targets
    return total


def answer(
    model: Any, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], max_new_tokens: int, temperature: float = 0
) -> str:
    ids = torch.tensor([prompt], device=language_model_of(model).device)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with _evaluating(model):
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            eos_token_id=_stop_tokens(model, tokenizer),
            pad_token_id=tokenizer.eos_token_id,
            use_cache=True,
            **sampling,
        )
    return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)


def _stop_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The model's own, and the one that closes a turn in the template, which may be another model's."""
    own = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(own if isinstance(own, list) else [] if own is None else [own])}
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
        ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("answer")[2].strip()
        stops |= set(tokenizer.encode(ending, add_special_tokens=False)[:1]) & set(tokenizer.added_tokens_decoder)
    return sorted(stops)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
