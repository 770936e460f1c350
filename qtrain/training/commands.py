"""What `qtrain data`, `eval` and `generate` do. Results go to standard output and the rest to the log."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import nn

from qtrain.fused.optimize import is_optimized, obstacle_to_optimizing, optimize
from qtrain.kv import CodebookCache
from qtrain.training import inputs
from qtrain.training.data.batches import Batching
from qtrain.training.data.encoding import Encoder, Example
from qtrain.training.inference import answer, summed_loss, summed_loss_through
from qtrain.training.settings import CacheSettings, EvalSettings, GenerateSettings, ShowDataSettings
from qtrain.training.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


def show_data(settings: ShowDataSettings) -> None:
    settings = inputs.resolve(settings)
    tokenizer = load_tokenizer(settings)
    for example in inputs.load_examples(settings, Encoder(tokenizer, settings.template_date)):
        text, trained = (
            tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
            for ids in (example.ids, example.ids[example.trained])
        )
        print(json.dumps({"text": text, "trained": trained}))


def evaluate(settings: EvalSettings) -> None:
    settings = inputs.resolve(settings)
    assert settings.max_length is not None
    examples = inputs.load_examples(settings, Encoder(load_tokenizer(settings), settings.template_date))
    model = optimize(inputs.load_for_inference(settings, settings.backend))
    inputs.require_known_ids(model, torch.tensor(max(example.ids.max() for example in examples)))
    if (cache := _codebook_cache(settings, model, exact_prompt=False)) is None:
        total = summed_loss(model, examples, Batching(settings.max_length, packing=is_optimized(model)))
    else:
        _say_what_is_coded(examples, settings.kv_window)
        total = summed_loss_through(cache, model, examples)
    tokens = sum(example.targets for example in examples)
    loss = total.item() / tokens
    print(json.dumps({"loss": loss, "perplexity": float(np.exp(loss)), "tokens": tokens}))


def generate(settings: GenerateSettings) -> None:
    settings = inputs.resolve(settings)
    tokenizer = load_tokenizer(settings)
    encoder = Encoder(tokenizer)
    prompt = encoder.encode_prompt(settings.prompt) if settings.raw else encoder.encode_question(settings.prompt)
    model = inputs.load_for_inference(settings, settings.backend, settings.prefill)
    inputs.require_known_ids(model, torch.tensor(prompt))
    if not obstacle_to_optimizing(model):
        optimize(model)
    cache = _codebook_cache(settings, model)
    set_seed(settings.seed)
    print(answer(model, tokenizer, prompt, settings.max_new_tokens, settings.temperature, cache=cache))


def _say_what_is_coded(examples: Sequence[Example], window: int) -> None:
    """A target is predicted from the tokens before it, of which the first and the window's are exact."""
    if coded := sum(int(example.trained[window + 2 :].sum()) for example in examples):
        logger.info(f"With an exact window of {window}, {coded:,} of the trained tokens are predicted from codes.")
    else:
        logger.warning(f"No example is longer than kv_window={window}, so this does not measure the codes at all.")


def _codebook_cache(settings: CacheSettings, model: nn.Module, **options: Any) -> CodebookCache | None:
    if settings.kv_codebook is None:
        return None
    return CodebookCache.load(settings.kv_codebook, model, window=settings.kv_window, **options)
