"""Resolves settings into the model and examples that they name."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from qtrain.checkpoints.checkpoint import open_checkpoint
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.load import default_device, load_through
from qtrain.errors import QtrainError, located
from qtrain.fused.phases import set_phase
from qtrain.fused.placement import keeps_any_on_host
from qtrain.kv import CodebookCache
from qtrain.training.adapter_files import load_adapter, read_adapter_config
from qtrain.training.data.columns import Columns
from qtrain.training.data.encoding import Encoder, Example
from qtrain.training.data.examples import read_examples
from qtrain.training.data.sources import may_have_splits, may_have_subsets, read_rows
from qtrain.training.inference import position_limit
from qtrain.training.output.publishing import warn_if_overtaken
from qtrain.training.output.settings_file import SETTINGS_FILE, read_settings_file
from qtrain.training.output.state import warn_if_base_changed
from qtrain.training.settings import (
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

logger = logging.getLogger(__name__)

Device = torch.device | str | None
Settings = TypeVar("Settings", bound=ModelSettings)

_STARTER_TASK = Path(__file__).parent / "starter_task"


def resolve(settings: Settings) -> Settings:
    """Fill in the defaults that depend on the model or the adapter, and make paths absolute."""
    adapter = getattr(settings, "adapter", None)
    usual = read_adapter_config(adapter).base_model_name_or_path if adapter else STARTER_MODEL
    if not (model := settings.model or usual):
        raise QtrainError(f"{adapter} does not name its base; pass --model")
    with located(model):
        checkpoint = open_checkpoint(model)
    if adapter:
        warn_if_overtaken(Path(adapter).expanduser())
        if _absolute(model) == usual:  # another base is the user's choice, and `load_adapter` speaks of it
            with located(model):
                warn_if_base_changed(Path(adapter).expanduser(), checkpoint.weight_files())

    paths = {name: getattr(settings, name, None) for name in ("adapter", "data", "eval_data", "chat_template")}
    changes: dict[str, Any] = {name: _absolute(path) for name, path in (paths | {"model": model}).items() if path}
    if settings.quantize == "auto":
        changes["quantize"] = "none" if checkpoint.is_quantized else _default_rounding(settings, adapter)
    if isinstance(settings, DataSettings):
        _require_chosen_parts(settings)
        changes["max_length"] = _max_length(settings, checkpoint.config)
    return dataclasses.replace(settings, **changes)


def max_length_of(settings: DataSettings) -> int:
    assert settings.model is not None, "resolve the settings first"
    return _max_length(settings, open_checkpoint(settings.model).config)


def load_base(
    settings: ModelSettings, dtype: str | None = None, device: Device = None, on_host: bool = False
) -> PreTrainedModel:
    """With `on_host`, `device` only rounds the layers, and the model stays in the host's memory to be sharded."""
    assert settings.model is not None, "resolve the settings first"
    quantize, dtype = None if settings.quantize == "none" else settings.quantize, dtype or settings.dtype
    worker = default_device() if device is None else torch.device(device)
    home = torch.device("cpu") if on_host else worker
    return load_through(settings.model, quantize, None if dtype == "auto" else dtype, worker, home)


def base_files(settings: ModelSettings) -> list[Path]:
    assert settings.model is not None, "resolve the settings first"
    return open_checkpoint(settings.model).weight_files()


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


def load_examples(settings: DataSettings, encoder: Encoder) -> Sequence[Example]:
    return _examples(settings.data, "train.jsonl", settings.data_split, settings, encoder)


def load_held_out(settings: TrainSettings | QuantizeSettings | MergeSettings, encoder: Encoder) -> Sequence[Example]:
    if settings.data and not settings.eval_data:
        return []
    return _examples(settings.eval_data, "held_out.jsonl", settings.eval_split, settings, encoder)


def _require_chosen_parts(settings: DataSettings) -> None:
    """A split or a subset that no source can have would be passed over, and the wrong rows read."""
    sources = {"data_split": "data", "eval_split": "eval_data"}
    for split_name, source_name in sources.items():
        if (split := getattr(settings, split_name, None)) == getattr(type(settings), split_name, None):
            continue
        if not (source := getattr(settings, source_name)):
            raise QtrainError(
                f"{split_name} is {split}, but there is no data set to take it from; pass --{source_name}"
            )
        if not may_have_splits(source):
            raise QtrainError(f"{split_name} is {split}, but {source} has no splits and is read whole")
    given = [source for name in sources.values() if (source := getattr(settings, name, None))]
    if settings.data_subset and not any(map(may_have_subsets, given)):
        lack = f"{given[0]} has no subsets" if given else "there is no data set to take it from; pass --data"
        raise QtrainError(f"data_subset is {settings.data_subset}, but {lack}")


def _examples(
    source: str | None, bundled: str, split: str, settings: DataSettings, encoder: Encoder
) -> Sequence[Example]:
    assert settings.max_length is not None, "resolve the settings first"
    columns = Columns(settings.columns if source else None)
    if source is None:
        rows = read_rows(str(_STARTER_TASK / bundled))
    else:
        rows = read_rows(source, settings.encoding, settings.data_subset, split, columns)
    calibrates = isinstance(settings, QuantizeSettings | CalibrateKvSettings)  # on prompts too, however long
    return read_examples(source or f"bundled {bundled}", rows, encoder, settings.max_length, calibrates, columns)


def _default_rounding(settings: ModelSettings, adapter: str | None) -> str:
    if not adapter:
        return "int4" if isinstance(settings, TrainSettings) else "none"
    if recorded := Folder(adapter).find(SETTINGS_FILE):
        return read_settings_file(recorded).get("quantize", "none")
    logger.warning(f"{adapter} does not say how its base was rounded, so the base stays dense; --quantize sets that.")
    return "none"


def _max_length(settings: DataSettings, config: Any) -> int:
    limit = getattr(config, "max_position_embeddings", None)
    if settings.max_length is None:
        return min(1024 if settings.data else 256, limit or 1024)
    if settings.max_length > position_limit(config):
        raise QtrainError(f"max_length is {settings.max_length}, but this model has only {limit} positions")
    return settings.max_length


def _absolute(source: str) -> str:
    path = Path(source).expanduser()
    if path.suffix == ".gguf" and path.is_file():  # the Hub's cache links each part of a split model to a blob
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.exists() else source
