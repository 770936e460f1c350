"""What `qtrain eval` does: measures the loss, through a codebook cache if one is named."""

import json
import logging
from collections.abc import Sequence

import numpy as np

from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.fused.optimize import is_optimized, optimize
from qtrain.training import inputs
from qtrain.training.data.batches import Batching
from qtrain.training.data.encoding import Encoder, Example
from qtrain.training.data.examples import largest_id
from qtrain.training.inference import summed_loss, summed_loss_through
from qtrain.training.settings import EvalSettings
from qtrain.training.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


def evaluate(settings: EvalSettings) -> None:
    settings = inputs.resolve(settings)
    assert settings.max_length is not None
    examples = inputs.load_examples(settings, Encoder(load_tokenizer(settings), settings.template_date))
    model = optimize(inputs.load_for_inference(settings, settings.backend))
    require_known_ids(model, largest_id(examples))
    if (cache := inputs.load_cache(settings, model, exact_prompt=False)) is None:
        total = summed_loss(model, examples, Batching(settings.max_length, packing=is_optimized(model)))
    else:
        _say_what_is_coded(examples, settings.kv_window)
        total = summed_loss_through(cache, model, examples)
    tokens = sum(example.targets for example in examples)
    loss = total.item() / tokens
    print(json.dumps({"loss": loss, "perplexity": float(np.exp(loss)), "tokens": tokens}))


def _say_what_is_coded(examples: Sequence[Example], window: int) -> None:
    """A target is predicted from the tokens before it, of which the first and the window's are exact."""
    if coded := sum(int(example.trained[window + 2 :].sum()) for example in examples):
        logger.info(f"With an exact window of {window}, {coded:,} of the trained tokens are predicted from codes.")
    else:
        logger.warning(f"No example is longer than kv_window={window}, so this does not measure the codes at all.")
