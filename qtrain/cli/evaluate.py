"""What `qtrain eval` does: measures the loss, through a codebook cache if one is named."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder, Example
from qtrain.data.examples import largest_id
from qtrain.data.sources import may_have_splits, may_have_subsets
from qtrain.engine.engine import packs
from qtrain.engine.optimize import optimize
from qtrain.errors import QtrainError
from qtrain.settings import EvalSettings
from qtrain.settings.data import each_of, held_out_share
from qtrain.training import inputs
from qtrain.training.inference import OVERFLOW_ADVICE, summed_loss, summed_loss_through
from qtrain.training.origins import Origin
from qtrain.training.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


def evaluate(settings: EvalSettings) -> None:
    settings, share = _as_its_run_evaluates(settings)
    settings = inputs.resolve(settings)
    encoder = Encoder(load_tokenizer(settings), settings.template_date)
    examples = inputs.load_divided(settings, encoder, share)[1] if share else inputs.load_examples(settings, encoder)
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


def _as_its_run_evaluates(settings: EvalSettings) -> tuple[EvalSettings, float]:
    """With an adapter, what is left at its default is its run's. Also gives the share that is held out, if any."""
    if not settings.adapter:
        return settings, 0
    origin = Origin.of(settings.adapter)
    run = origin.run
    changes: dict[str, Any] = {"max_length": settings.max_length or origin.max_length}
    if settings.data:
        return replace(settings, **changes), 0

    if (share := held_out_share(run.get("eval_split"))) and changes["max_length"] != origin.max_length:
        raise QtrainError("another max_length might hold out other rows than the run's; drop it, or pass --data")
    if sources := list(map(origin.find, each_of(run.get("data" if share else "eval_data")))):
        inherited = {name: run.get(name, getattr(settings, name)) for name in ("columns", "encoding", "template_date")}
        if any(map(may_have_splits, sources)):
            inherited["data_split"] = run["data_split"] if share else run.get("eval_split", "test")
        if any(map(may_have_subsets, sources)):
            inherited["data_subset"] = run.get("data_subset")
        usual = EvalSettings()
        changes |= {name: own for name, own in inherited.items() if getattr(settings, name) == getattr(usual, name)}
    elif run and not run.get("data"):
        sources = [str(inputs.STARTER_TASK / ("train.jsonl" if share else "held_out.jsonl"))]
    else:
        raise QtrainError(f"{settings.adapter} names no held-out data to score; pass --data")
    return replace(settings, data=sources, **changes), share


def _say_what_is_coded(examples: Sequence[Example], window: int) -> None:
    """A target is predicted from the tokens before it, of which the first and the window's are exact."""
    if coded := sum(int(example.trained[window + 2 :].sum()) for example in examples):
        logger.info(f"With an exact window of {window}, {coded:,} of the trained tokens are predicted from codes.")
    else:
        raise QtrainError(
            f"no example is longer than kv_window={window}, so no code would be read; lower that, or give longer data"
        )
