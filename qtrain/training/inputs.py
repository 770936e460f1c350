"""Resolves settings into the model, tokenizer and examples that they name."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from qtrain.checkpoints.config import read_config
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.load import load
from qtrain.errors import QtrainError, located
from qtrain.training.adapters import load_adapter, read_adapter_config
from qtrain.training.data.encoding import Encoder, Example
from qtrain.training.data.examples import read_examples
from qtrain.training.data.sources import read_rows
from qtrain.training.run_folder import read_settings
from qtrain.training.settings import STARTER_MODEL, DataSettings, ModelSettings, TrainSettings

Settings = TypeVar("Settings", bound=ModelSettings)

_STARTER_TASK = Path(__file__).parent / "starter_task"


def resolve(settings: Settings) -> Settings:
    """Fill in the defaults that depend on the model or the adapter, and make paths absolute."""
    adapter = getattr(settings, "adapter", None)
    model = settings.model or (read_adapter_config(adapter).base_model_name_or_path if adapter else STARTER_MODEL)
    if not model:
        raise QtrainError(f"{adapter} does not name its base; pass --model")
    with located(model):
        config, quantization = read_config(Folder(model))

    paths = {name: getattr(settings, name, None) for name in ("adapter", "data", "eval_data", "chat_template")}
    changes: dict[str, Any] = {name: _absolute(path) for name, path in (paths | {"model": model}).items() if path}
    if settings.quantize == "auto":
        trained_on = read_settings(Path(changes["adapter"])).get("quantize", "none") if adapter else "none"
        changes["quantize"] = "none" if quantization else "int4" if isinstance(settings, TrainSettings) else trained_on
    if isinstance(settings, DataSettings):
        changes["max_length"] = _max_length(settings, config)
    return dataclasses.replace(settings, **changes)


def load_base(settings: ModelSettings, device: torch.device | str | None = None) -> PreTrainedModel:
    assert settings.model is not None, "resolve the settings first"
    quantize = None if settings.quantize == "none" else settings.quantize
    return load(settings.model, quantize, None if settings.dtype == "auto" else settings.dtype, device)


def load_adapted(settings: ModelSettings, device: torch.device | str | None = None) -> nn.Module:
    base, adapter = load_base(settings, device), getattr(settings, "adapter", None)
    return load_adapter(base, adapter) if adapter else base


def load_tokenizer(settings: ModelSettings) -> PreTrainedTokenizerBase:
    """A run saves its tokenizer, with the chat template that it was trained on."""
    adapter, template = getattr(settings, "adapter", None), getattr(settings, "chat_template", None)
    tokenizer = _tokenizer(adapter if adapter and Path(adapter, "tokenizer_config.json").exists() else settings.model)
    if template:
        is_file = Path(template).is_file()
        tokenizer.chat_template = (
            Path(template).read_text("utf-8-sig") if is_file else _tokenizer(template).chat_template
        )
        if not tokenizer.chat_template:
            raise QtrainError(f"chat_template is {template}, which holds no template")
    return tokenizer


def load_examples(settings: DataSettings, encoder: Encoder) -> list[Example]:
    return _examples(settings.data, "train.jsonl", settings.data_split, settings, encoder)


def load_held_out(settings: TrainSettings, encoder: Encoder) -> list[Example]:
    if settings.data and not settings.eval_data:
        return []
    return _examples(settings.eval_data, "held_out.jsonl", settings.eval_split, settings, encoder)


def _examples(source: str | None, bundled: str, split: str, settings: DataSettings, encoder: Encoder) -> list[Example]:
    assert settings.max_length is not None, "resolve the settings first"
    if source is None:
        rows = read_rows(str(_STARTER_TASK / bundled))
    else:
        rows = read_rows(source, settings.encoding, settings.data_subset, split)
    return read_examples(source or f"bundled {bundled}", rows, encoder, settings.max_length)


def _max_length(settings: DataSettings, config: Any) -> int:
    limit = getattr(config, "max_position_embeddings", None)
    if settings.max_length is None:
        return min(1024 if settings.data else 256, limit or 1024)
    if limit and settings.max_length > limit and not getattr(config, "rope_parameters", None):
        raise QtrainError(f"max_length is {settings.max_length}, but this model has only {limit} positions")
    return settings.max_length


def _tokenizer(source: str | None) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise QtrainError(f"{source}: cannot load its tokenizer: {str(error).strip().splitlines()[0]}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers builds an empty one from the config alone
        raise QtrainError(f"{source}: there is no tokenizer (tokenizer.json); copy it from the original model")
    return tokenizer


def _absolute(source: str) -> str:
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source
