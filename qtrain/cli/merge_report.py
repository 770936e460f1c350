"""The text that `qtrain merge` calibrates and measures on, and its report of how much of the gain was kept."""

import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder, Example
from qtrain.data.examples import end_to_end, largest_id
from qtrain.data.store import lengths_of
from qtrain.engine.engine import packs
from qtrain.engine.optimize import optimize
from qtrain.errors import QtrainError
from qtrain.settings import EvalSettings, MergeSettings
from qtrain.training import inputs
from qtrain.training.held_out import load_scored
from qtrain.training.inference import summed_loss
from qtrain.training.origins import Origin
from qtrain.training.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

_KEYS = ("loss_base", "loss_adapter", "loss_merged", "gain_kept")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 8, 100  # without eval_data, one example in so many is held out, up to so many


def measure(settings: MergeSettings, written: MergeSettings, held_out: Sequence[Example]) -> dict[str, float | None]:
    if not held_out:
        inputs.load_base(written, device="cpu")  # it must at least load
        logger.warning("Nothing was measured. With --eval_data, the report says how much of the gain was kept.")
        return dict.fromkeys(_KEYS)
    try:
        return _compare(settings, written, held_out)
    except torch.OutOfMemoryError:  # the written model may be larger than the one that was trained
        logger.warning(
            "The GPU has no room to measure the model. `qtrain eval` can, on a CPU or with --backend stream."
        )
        return dict.fromkeys(_KEYS)


def _compare(settings: MergeSettings, written: MergeSettings, held_out: Sequence[Example]) -> dict[str, float | None]:
    merged, bare = _loss(written, held_out), replace(settings, adapter=None)
    if len(load_tokenizer(settings)) > len(load_tokenizer(bare)) and math.isfinite(merged):
        logger.info("The base cannot read the adapter's new tokens, so it has no loss to compare with.")
        return {"loss_base": None, "loss_adapter": _loss(settings, held_out), "loss_merged": merged, "gain_kept": None}
    base = _loss(bare, held_out)
    adapted = _loss(settings, held_out) if settings.adapter else base
    if not all(map(math.isfinite, (base, adapted, merged))):
        raise QtrainError(
            f"the loss is {base:.4g} for the base, {adapted:.4g} with the adapter and {merged:.4g} merged, so nothing "
            "was written; if the adapter is sound, use dtype bfloat16 or float32"
        )
    if adapted >= base:
        logger.warning("The adapter does not lower the loss on this data, so there is no gain to keep a share of.")
    kept = (base - merged) / (base - adapted) if adapted < base else None
    return {"loss_base": base, "loss_adapter": adapted, "loss_merged": merged, "gain_kept": kept}


def _loss(settings: MergeSettings, examples: Sequence[Example]) -> float:
    """As `qtrain eval` gives it. Each model is loaded on its own, so the device holds one at a time."""
    gc.collect()  # a quantized model refers to itself, through its `save_pretrained`
    model = optimize(inputs.load_adapted(settings))
    require_known_ids(model, largest_id(examples))
    total = summed_loss(model, examples, Batching(inputs.row_length(settings), packing=packs(model)))
    return total.item() / sum(example.targets for example in examples)


def choose_text(
    settings: MergeSettings, encoder: Encoder, origin: Origin | None
) -> tuple[Tensor | None, Sequence[Example]]:
    """The windows to calibrate on, and the examples to measure on, which are cut as `qtrain eval` cuts them."""
    run_length = origin.max_length if origin else None
    reading = replace(settings, max_length=settings.max_length or run_length)
    held_out: Sequence[Example]
    if settings.eval_data:
        held_out = inputs.load_held_out(replace(reading, data=settings.eval_data), encoder)
    else:
        run, held_out = _held_out_by_the_run(settings)
        if held_out:  # the data is read alike, or they could not be found in it
            reading = replace(reading, max_length=run.max_length)
            encoder = Encoder(encoder.tokenizer, run.template_date)
    if not settings.data:
        return None, held_out

    # Only a sample of these is used, so a long one may be cut.
    examples = inputs.load_examples(replace(reading, max_length=(longest := inputs.row_length(reading))), encoder)
    if held_out and not settings.eval_data:
        measured = {example.ids[:longest].tobytes() for example in held_out}
        others = examples.only(index for index, each in enumerate(examples) if each.ids.tobytes() not in measured)
        examples, held_out = (others, held_out) if others else (examples, [])
    tokens = int(lengths_of(examples).sum())
    spare = min(math.ceil(len(examples) / _HELD_OUT_SHARE), _MOST_HELD_OUT, len(examples) - 1)
    if spare and not held_out:
        order = np.random.default_rng(settings.seed).permutation(len(examples))  # that of `end_to_end`
        held_out = [examples[index] for index in order[-spare:]]
        tokens -= int(lengths_of(held_out).sum())
        logger.info(f"Measuring on {spare} examples of data, which calibration does not see but training may have.")
    length = min(inputs.row_length(settings), tokens)
    ids = end_to_end(examples, settings.seed, min(settings.windows, tokens // length) * length)
    windows = ids.view(-1, length).long()
    logger.info(f"Calibrating on {len(windows)} windows of {length} tokens.")
    return windows, held_out


def _held_out_by_the_run(settings: MergeSettings) -> tuple[EvalSettings, Sequence[Example]]:
    """With the settings that they were read by."""
    run = EvalSettings(
        adapter=settings.adapter, model=settings.model, quantize=settings.quantize, allow_other_base=True
    )
    if not settings.adapter:
        return run, []
    try:
        run, examples = load_scored(run)
    except QtrainError:  # it held out none, or its files have gone or changed
        return run, []
    return run, [examples[index] for index in range(min(len(examples), _MOST_HELD_OUT))]
