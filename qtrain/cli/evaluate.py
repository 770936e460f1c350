"""What `qtrain eval` does: measures the loss, through a codebook cache if one is named."""

import json
import logging
import math
from collections.abc import Sequence

import numpy as np

from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.data.batches import Batching
from qtrain.data.encoding import Example
from qtrain.data.examples import largest_id
from qtrain.engine.engine import packs
from qtrain.engine.optimize import optimize
from qtrain.errors import QtrainError
from qtrain.settings import EvalSettings
from qtrain.training import inputs
from qtrain.training.held_out import load_scored
from qtrain.training.inference import OVERFLOW_ADVICE, summed_loss, summed_loss_through

logger = logging.getLogger(__name__)


def evaluate(settings: EvalSettings) -> None:
    settings, examples = load_scored(settings)
    model = optimize(inputs.load_for_inference(settings, settings.backend))
    require_known_ids(model, largest_id(examples))
    if (cache := inputs.load_cache(settings, model, exact_prompt=False)) is None:
        total = summed_loss(model, examples, Batching(inputs.row_length(settings), packing=packs(model)))
    else:
        _say_what_is_coded(examples, settings.kv_window)
        total = summed_loss_through(cache, model, examples)
    tokens = sum(example.targets for example in examples)
    if not math.isfinite(loss := total.item() / tokens):
        raise QtrainError(f"the loss is {loss}. {OVERFLOW_ADVICE}")
    print(json.dumps({"loss": loss, "perplexity": float(np.exp(loss)), "tokens": tokens}))


def _say_what_is_coded(examples: Sequence[Example], window: int) -> None:
    """A target is predicted from the tokens before it, of which the first and the window's are exact."""
    if coded := sum(int(example.trained[window + 2 :].sum()) for example in examples):
        logger.info(f"With an exact window of {window}, {coded:,} of the trained tokens are predicted from codes.")
    else:
        raise QtrainError(
            f"no example is longer than kv_window={window}, so no code would be read; lower that, or give longer data"
        )
