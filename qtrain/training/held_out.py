"""Finds the examples to score: those that are named, or else those that an adapter's run held out."""

from dataclasses import replace
from typing import Any

from qtrain.data.encoding import Encoder
from qtrain.data.sources import may_have_splits, may_have_subsets
from qtrain.data.store import ExampleStore
from qtrain.errors import QtrainError
from qtrain.settings import EvalSettings
from qtrain.settings.data import each_of, held_out_share
from qtrain.training import inputs
from qtrain.training.origins import Origin
from qtrain.training.tokenizer import load_tokenizer


def load_scored(settings: EvalSettings) -> tuple[EvalSettings, ExampleStore]:
    """With the settings, resolved."""
    origin = Origin.of(settings.adapter) if settings.adapter else None
    are_the_runs = bool(origin and not settings.data)
    settings, share = _as_its_run_evaluates(settings, origin) if origin else (settings, 0)
    settings = inputs.resolve(settings)
    encoder = Encoder(load_tokenizer(settings), settings.template_date)
    if not share:
        return settings, inputs.load_examples(settings, encoder, are_the_runs)
    examples = inputs.load_divided(settings, encoder, share)[1]
    if origin and origin.record and origin.record.held_out != examples.choice:
        raise QtrainError(
            f"the data has changed since {settings.adapter} was trained, so the rows that it held out cannot be told "
            "from those that it was trained on; pass --data"
        )
    return settings, examples


def _as_its_run_evaluates(settings: EvalSettings, origin: Origin) -> tuple[EvalSettings, float]:
    """What is left at its default is the adapter's run's. Also gives the share that is held out, if any."""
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
        if settings.template_date == EvalSettings().template_date:
            changes["template_date"] = run.get("template_date")
    else:
        raise QtrainError(f"{settings.adapter} names no held-out data to score; pass --data")
    return replace(settings, data=sources, **changes), share
