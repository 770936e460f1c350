"""Resolves settings into the model and examples that they name."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from qtrain.checkpoints.checkpoint import Checkpoint, open_checkpoint
from qtrain.checkpoints.load import default_device, load_through
from qtrain.data.columns import Columns
from qtrain.data.encoding import Encoder
from qtrain.data.examples import read_examples
from qtrain.data.mixture import Mixture
from qtrain.data.rows import Row
from qtrain.data.sources import (
    files_of,
    is_same_file,
    is_unsplit_folder,
    may_have_splits,
    may_have_subsets,
    read_rows,
)
from qtrain.data.splits import TRAIN
from qtrain.data.store import ExampleStore
from qtrain.engine.phases import set_phase
from qtrain.engine.placement import keeps_any_on_host
from qtrain.errors import QtrainError, located
from qtrain.kv import CodebookCache
from qtrain.settings import (
    STARTER_MODEL,
    AdapterSettings,
    CacheSettings,
    CalibrateKvSettings,
    DataSettings,
    MergeSettings,
    ModelSettings,
    QuantizeSettings,
    TrainSettings,
)
from qtrain.settings.data import Sources, each_of
from qtrain.training.adapter_files import load_adapter
from qtrain.training.inference import position_limit
from qtrain.training.origins import Origin
from qtrain.training.output.publishing import latest_adapter
from qtrain.training.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

Device = torch.device | str | None
Settings = TypeVar("Settings", bound=ModelSettings)

STARTER_TASK = Path(__file__).parent / "starter_task"
_CALIBRATING = QuantizeSettings | CalibrateKvSettings  # on prompts too, in windows of one length


def resolve(settings: Settings) -> Settings:
    """Fill in the defaults that depend on the model or the adapter, and check that the two belong together."""
    changes: dict[str, Any] = {"model": settings.model or STARTER_MODEL}
    origin, must_match = None, False
    if isinstance(settings, AdapterSettings) and settings.adapter:
        origin, must_match = Origin.of(latest_adapter(settings.adapter)), not settings.allow_other_base
        changes = {"adapter": origin.adapter, "model": origin.base(settings.model)}
    with located(changes["model"]):
        checkpoint = open_checkpoint(changes["model"])
    if origin and must_match:
        _require_own_base(origin, changes["model"], checkpoint)

    if settings.quantize == "auto":
        usual = "int4" if isinstance(settings, TrainSettings) else "none"
        changes["quantize"] = "none" if checkpoint.is_quantized else origin.rounding() if origin else usual
    if isinstance(settings, DataSettings):
        _require_chosen_parts(settings)
        _require_held_out_apart(settings)
        length = _row_length(settings, checkpoint.config)
        if isinstance(settings, _CALIBRATING):
            changes["max_length"] = length
    return dataclasses.replace(settings, **changes)


def _require_own_base(origin: Origin, model: str, checkpoint: Checkpoint) -> None:
    with located(model):
        differences = origin.base_differences(checkpoint)
    if differences:
        raise QtrainError(
            f"{model} is not the base that {origin.adapter} was trained on: {differences}. Name that base with "
            "--model, or pass --allow_other_base to use this one all the same"
        )
    origin.warn_of_another_name(model)


def row_length(settings: DataSettings) -> int:
    """How many tokens are packed into a row, and a document is cut into."""
    return _row_length(settings, checkpoint_of(settings).config)


def checkpoint_of(settings: ModelSettings) -> Checkpoint:
    assert settings.model is not None, "resolve the settings first"
    return open_checkpoint(settings.model)


def load_base(
    settings: ModelSettings,
    dtype: str | None = None,
    device: Device = None,
    on_host: bool = False,
    expert_parallel: int = 1,
) -> PreTrainedModel:
    """With `on_host`, `device` only rounds the layers, and the model stays in the host's memory to be sharded."""
    assert settings.model is not None, "resolve the settings first"
    quantize, dtype = None if settings.quantize == "none" else settings.quantize, dtype or settings.dtype
    worker = default_device() if device is None else torch.device(device)
    home = torch.device("cpu") if on_host else worker
    return load_through(settings.model, quantize, None if dtype == "auto" else dtype, worker, home, expert_parallel)


def load_adapted(
    settings: AdapterSettings, dtype: str | None = None, device: Device = None, on_host: bool = False
) -> nn.Module:
    base = load_base(settings, dtype, device, on_host)
    return load_adapter(base, settings.adapter) if settings.adapter else base


def load_for_inference(settings: AdapterSettings, backend: str, prefill: str | None = None) -> nn.Module:
    model = load_adapted(settings, on_host=keeps_any_on_host(backend=backend, prefill=prefill))
    return set_phase(model, "generate", backend=backend, prefill=prefill, device=default_device())


def load_cache(settings: CacheSettings, model: nn.Module, **options: Any) -> CodebookCache | None:
    if settings.kv_codebook is None:
        return None
    return CodebookCache.load(settings.kv_codebook, model, window=settings.kv_window, **options)


def load_examples(settings: DataSettings, encoder: Encoder | None = None, are_held_out: bool = False) -> ExampleStore:
    encoder = encoder or Encoder(load_tokenizer(settings), settings.template_date)
    return _examples(settings.data, "train.jsonl", settings.data_split, are_held_out, settings, encoder)


def load_held_out(settings: TrainSettings | QuantizeSettings | MergeSettings, encoder: Encoder) -> ExampleStore:
    if settings.data and not settings.eval_data:
        return ExampleStore()
    return _examples(settings.eval_data, "held_out.jsonl", str(settings.eval_split), True, settings, encoder)


def load_for_training(settings: TrainSettings, encoder: Encoder) -> tuple[ExampleStore, ExampleStore]:
    """The examples to train on, and those that are held out."""
    if not ((share := settings.held_out_share) or settings.data_weights):
        return load_examples(settings, encoder), load_held_out(settings, encoder)
    examples, held_out = load_divided(settings, encoder, share, settings.data_weights)
    return examples, held_out if share else load_held_out(settings, encoder)


def load_divided(
    settings: DataSettings, encoder: Encoder, share: float, weights: Sequence[float] = ()
) -> tuple[ExampleStore, ExampleStore]:
    mixture = Mixture(_sources(settings.data, "train.jsonl", settings.data_split, False, settings))
    examples = _read(settings.data, "train.jsonl", mixture.rows(), settings, encoder, mixture.note)
    return mixture.divide(examples, share, weights)


def _require_chosen_parts(settings: DataSettings) -> None:
    """A split or a subset that no source can have would be passed over, and the wrong rows read."""
    names = {"data_split": "data", "eval_split": "eval_data"}
    for split_name, source_name in names.items():
        if (split := getattr(settings, split_name, None)) == getattr(type(settings), split_name, None):
            continue
        if split_name == "eval_split" and isinstance(settings, TrainSettings) and settings.held_out_share:
            continue
        if not (sources := each_of(getattr(settings, source_name))):
            share = ", or a share such as 0.05" * (split_name == "eval_split" and isinstance(settings, TrainSettings))
            raise QtrainError(
                f"{split_name} is {split}, but there is no data set to take it from; pass --{source_name}{share}"
            )
        if not any(map(may_have_splits, sources)):
            raise QtrainError(f"{split_name} is {split}, but {sources[0]} has no splits and is read whole")
    given = [source for name in names.values() for source in each_of(getattr(settings, name, None))]
    if settings.data_subset and not any(map(may_have_subsets, given)):
        lack = f"{given[0]} has no subsets" if given else "there is no data set to take it from; pass --data"
        raise QtrainError(f"data_subset is {settings.data_subset}, but {lack}")


def _require_held_out_apart(settings: DataSettings) -> None:
    """Unless they are named as the very same rows, which nobody does by mistake."""
    sources, others = each_of(settings.data), each_of(getattr(settings, "eval_data", None))
    subset, split, other_split = settings.data_subset, settings.data_split, str(getattr(settings, "eval_split", None))
    are_same = len(sources) == len(others) and all(map(is_same_file, sorted(sources), sorted(others)))
    if are_same and (split == other_split or not any(map(may_have_splits, sources))):
        return
    trained = {source: files_of(source, subset, split) for source in sources if others}
    held_out = {other: files_of(other, subset, _held_out_split(other, other_split)) for other in others if sources}
    for source, other in itertools.product(sources, others):
        if trained[source] & held_out[other]:
            if is_same_file(source, other):  # as a shell's glob may leave it
                raise QtrainError(f"{other} is to be held out, but is also among data; leave it out there")
            raise QtrainError(f"{other} is to be held out, but is also among the files of {source}; move it")


def _held_out_split(source: str, split: str) -> str:
    """A folder of held-out files need not call them a test split."""
    return TRAIN if split == TrainSettings.eval_split and is_unsplit_folder(source) else split


def _examples(
    given: Sources, bundled: str, split: str, are_held_out: bool, settings: DataSettings, encoder: Encoder
) -> ExampleStore:
    rows = itertools.chain.from_iterable(rows for _, rows in _sources(given, bundled, split, are_held_out, settings))
    return _read(given, bundled, rows, settings, encoder)


def _sources(
    given: Sources, bundled: str, split: str, are_held_out: bool, settings: DataSettings
) -> list[tuple[str, Iterable[Row]]]:
    def rows(source: str) -> Iterator[Row]:  # opened only when its turn comes
        own = _held_out_split(source, split) if are_held_out else split
        yield from read_rows(source, settings.encoding, settings.data_subset, own, Columns(settings.columns))

    return [(source, rows(source)) for source in each_of(given)] or [(bundled, read_rows(str(STARTER_TASK / bundled)))]


def _read(
    given: Sources, bundled: str, rows: Iterable[Row], settings: DataSettings, encoder: Encoder, note: Any = None
) -> ExampleStore:
    config, columns = checkpoint_of(settings).config, Columns(settings.columns if given else None)
    name = ", ".join(each_of(given)) or f"bundled {bundled}"
    length, calibrates = _row_length(settings, config), isinstance(settings, _CALIBRATING)
    whole_up_to = None if settings.max_length else _positions(config)
    return read_examples(name, rows, encoder, length, calibrates, columns, whole_up_to, note)


def _row_length(settings: DataSettings, config: Any) -> int:
    if settings.max_length is None:
        return int(min(1024 if settings.data else 256, _positions(config)))
    if settings.max_length > position_limit(config):
        raise QtrainError(
            f"max_length is {settings.max_length}, but this model has only {_positions(config)} positions"
        )
    return settings.max_length


def _positions(config: Any) -> float:
    """That the model was trained for."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else math.inf
