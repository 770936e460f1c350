"""What `qtrain generate` does: answers one prompt."""

import warnings

from accelerate.utils import set_seed

from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.data.encoding import Encoder
from qtrain.engine.optimize import optimize
from qtrain.settings import GenerateSettings
from qtrain.training import inputs
from qtrain.training.inference import answer
from qtrain.training.origins import Origin
from qtrain.training.tokenizer import load_tokenizer


def generate(settings: GenerateSettings) -> None:
    settings = inputs.resolve(settings)
    tokenizer = load_tokenizer(settings)
    encoder = Encoder(tokenizer)
    prompt = encoder.encode_prompt(settings.prompt) if _is_raw(settings) else encoder.encode_question(settings.prompt)
    model = inputs.load_for_inference(settings, settings.backend, settings.prefill)
    require_known_ids(model, max(prompt, default=0))
    with warnings.catch_warnings(action="ignore"):  # about packing and the loss
        optimize(model)
    cache = inputs.load_cache(settings, model)
    set_seed(settings.seed)
    print(answer(model, tokenizer, prompt, settings.max_new_tokens, settings.temperature, cache=cache))


def _is_raw(settings: GenerateSettings) -> bool:
    if settings.raw is not None or not settings.adapter:
        return bool(settings.raw)
    record = Origin.of(settings.adapter).record
    return record is not None and record.layout == "raw"
