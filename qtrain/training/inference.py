"""Held-out loss and sample answers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor, nn
from transformers import Cache, LogitsProcessor, PreTrainedTokenizerBase

from qtrain.checkpoints.record import stop_tokens_of
from qtrain.data.batches import Batching
from qtrain.data.encoding import Example
from qtrain.engine.engine import fuses_loss, require_next_token_loss
from qtrain.engine.generation import options_for_cache, options_for_graph
from qtrain.errors import QtrainError
from qtrain.model_parts import cache_argument, language_model_of
from qtrain_kernels.cross_entropy import IGNORED

_CHUNK = 1024  # tokens
_LEAST_TEMPERATURE = 1e-6  # a lower one is as good as none, and could overflow the logits
OVERFLOW_ADVICE = "If the adapter's run did not diverge, pass dtype bfloat16 or float32"


def summed_loss(model: nn.Module, examples: Sequence[Example], batching: Batching) -> Tensor:
    """Over this rank's share of the examples' targets."""
    require_next_token_loss(model)
    device = language_model_of(model).device
    options = {"logits_to_keep": 1} if fuses_loss(model) else {}  # the fused loss does without them
    if getattr(language_model_of(model).config.get_text_config(), "output_router_logits", False):
        options["output_router_logits"] = False  # the routers' loss is no part of a perplexity
    total = torch.zeros((), dtype=torch.float64, device=device)
    with _evaluating(model):
        for rows in batching.arrange(examples):
            for batch in batching.step(rows).batches:
                total += model(**batch.on(device), use_cache=False, **options).loss.double() * batch.targets
    return total


def summed_loss_through(cache: Cache, model: nn.Module, examples: Sequence[Example]) -> Tensor:
    """Each example passes through the cache in chunks, so neither its logits nor its exact keys are held whole."""
    device, options = language_model_of(model).device, {cache_argument(model): cache, "use_cache": True}
    total = torch.zeros((), dtype=torch.float64, device=device)
    with _evaluating(model):
        for example in examples:
            cache.reset()
            ids, is_trained = (torch.tensor(array, device=device) for array in (example.ids, example.trained))
            targets = ids.long().where(is_trained, IGNORED)[1:]
            for chunk, own in zip(ids[:-1].long().split(_CHUNK), targets.split(_CHUNK), strict=True):
                logits = model(input_ids=chunk[None], **options).logits[0]
                total += nn.functional.cross_entropy(logits.float(), own, ignore_index=IGNORED, reduction="sum")
    return total


def answer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Sequence[int],
    max_new_tokens: int,
    temperature: float = 0,
    in_step: bool = False,
    cache: Cache | None = None,
) -> str:
    """With `in_step`, every rank must call this, and all go on until the last has ended."""
    ids = torch.tensor([prompt], device=language_model_of(model).device)
    if (room := position_limit(model.config) - len(prompt)) < 1:
        raise QtrainError(f"the prompt has {len(prompt)} tokens, which fill all this model's positions")
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    sampling = {"do_sample": True, "temperature": temperature} if temperature >= _LEAST_TEMPERATURE else greedy
    max_new_tokens = int(min(max_new_tokens, room))
    length = len(prompt) + max_new_tokens
    caching = options_for_graph(model, length) if cache is None else options_for_cache(model, cache)
    with _evaluating(model):
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            eos_token_id=stop_tokens(model, tokenizer),
            pad_token_id=tokenizer.eos_token_id,
            use_cache=True,
            num_beams=1,
            num_return_sequences=1,
            synced_gpus=in_step and torch.distributed.get_world_size() > 1,
            logits_processor=[watch := _NanWatch()],
            **sampling,
            **caching,
        )
    if watch.saw_nan:
        raise QtrainError(f"the model's logits are NaN. {OVERFLOW_ADVICE}")
    return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)


def position_limit(config: Any) -> float:
    """Rotary positions go on past their trained length; a learned table ends."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    return math.inf if not limit or getattr(config, "rope_parameters", None) else limit


def stop_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The model's own, and the one that closes a turn in the template, which may be another model's."""
    stops = {tokenizer.eos_token_id, *stop_tokens_of(model)}
    if tokenizer.chat_template:
        stops |= set(_turn_end(tokenizer)) & set(tokenizer.added_tokens_decoder)
    return sorted(stops)


def _turn_end(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The token after an answer, in the first of these chats that the template takes."""
    turns = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
    for chat in (turns, [{"role": "system", "content": "rules"}, *turns]):
        with suppress(TemplateError, TypeError):
            ending = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("answer")[2].strip()
            return tokenizer.encode(ending, add_special_tokens=False)[:1]
    return []


class _NanWatch(LogitsProcessor):
    """It notes them on the device, so that no token waits for the answer."""

    saw_nan: Tensor | bool = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_broken = ~scores.amax(dim=-1, keepdim=True).isfinite()
        self.saw_nan = is_broken.any() | self.saw_nan
        return scores.masked_fill(is_broken, 0)  # or sampling would fail first, on a GPU by an assertion


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
