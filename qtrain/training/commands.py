"""What `qtrain data`, `eval` and `generate` do. Results go to standard output and the rest to the log."""

import json

import numpy as np
from accelerate.utils import set_seed
from torch import nn

from qtrain.checkpoints.load import default_device
from qtrain.fused.optimize import is_optimized, obstacle_to_optimizing, optimize
from qtrain.fused.phases import set_phase
from qtrain.fused.placement import keeps_any_on_host
from qtrain.training import inputs
from qtrain.training.data.batches import Batching
from qtrain.training.data.encoding import Encoder
from qtrain.training.inference import answer, summed_loss
from qtrain.training.settings import EvalSettings, GenerateSettings, ShowDataSettings


def show_data(settings: ShowDataSettings) -> None:
    settings = inputs.resolve(settings)
    tokenizer = inputs.load_tokenizer(settings)
    for example in inputs.load_examples(settings, Encoder(tokenizer, settings.template_date)):
        text, trained = (
            tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
            for ids in (example.ids, example.ids[example.trained])
        )
        print(json.dumps({"text": text, "trained": trained}))


def evaluate(settings: EvalSettings) -> None:
    settings = inputs.resolve(settings)
    assert settings.max_length is not None
    examples = inputs.load_examples(settings, Encoder(inputs.load_tokenizer(settings), settings.template_date))
    model = optimize(_load_for_inference(settings))
    tokens = sum(example.targets for example in examples)
    loss = summed_loss(model, examples, Batching(settings.max_length, packing=is_optimized(model))).item() / tokens
    print(json.dumps({"loss": loss, "perplexity": float(np.exp(loss)), "tokens": tokens}))


def generate(settings: GenerateSettings) -> None:
    settings = inputs.resolve(settings)
    tokenizer = inputs.load_tokenizer(settings)
    encoder = Encoder(tokenizer)
    prompt = encoder.encode_prompt(settings.prompt) if settings.raw else encoder.encode_question(settings.prompt)
    model = _load_for_inference(settings, settings.prefill)
    if not obstacle_to_optimizing(model):
        optimize(model)
    set_seed(settings.seed)
    print(answer(model, tokenizer, prompt, settings.max_new_tokens, settings.temperature))


def _load_for_inference(settings: EvalSettings | GenerateSettings, prefill: str | None = None) -> nn.Module:
    model = inputs.load_adapted(settings, on_host=keeps_any_on_host(backend=settings.backend, prefill=prefill))
    return set_phase(model, "generate", backend=settings.backend, prefill=prefill, device=default_device())
