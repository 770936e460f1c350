"""Trains on from an adapter, which keeps its own shape. The optimizer and the schedule start afresh."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.utils import get_peft_model_state_dict
from transformers import PreTrainedModel

from qtrain.errors import QtrainError
from qtrain.settings import TrainSettings
from qtrain.training.adapter_files import read_adapter, set_weights
from qtrain.training.adapters import token_rows, trainable_model
from qtrain.training.origins import Origin

_IN_THE_CONFIG = {"lora_rank": "r", "lora_alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}
_LAYERS = ("target_modules", "modules_to_save")


def with_shape_of(origin: Origin, settings: TrainSettings) -> TrainSettings:
    """A setting that was left at its default becomes the adapter's. Any other must be that already."""
    if not isinstance(origin.config, LoraConfig):
        raise QtrainError(f"{origin.adapter} is no LoRA adapter, so the trainer cannot go on from it")
    usual = TrainSettings()
    own = {name: getattr(origin.config, field) for name, field in _IN_THE_CONFIG.items()}
    own |= {name: origin.run.get(name, _names(getattr(origin.config, name))) for name in _LAYERS}
    own["adapt_experts"] = origin.run.get("adapt_experts", bool(origin.config.target_parameters) or None)
    for name, value in own.items():
        given = getattr(settings, name)
        if given != getattr(usual, name) and (_names(given) != _names(value) if name in _LAYERS else given != value):
            raise QtrainError(f"{name} is {given}, but {origin.adapter} decides that; leave it out")
    return dataclasses.replace(settings, **own)


def _names(modules: Any) -> list[str]:
    return [modules] if isinstance(modules, str) else sorted(modules or ())


def tokens_trained_by(origin: Origin) -> set[int]:
    rows = getattr(origin.config, "trainable_token_indices", None) or []
    return set(itertools.chain(*rows.values()) if isinstance(rows, dict) else rows)


def continue_adapter(
    source: str, base: PreTrainedModel, settings: TrainSettings, token_ids: Sequence[int], new_ids: list[int]
) -> PeftModel:
    """`token_ids` are tokens whose embeddings are trained too, besides the adapter's own. Of those, `new_ids` start
    from the base's rows, whatever a whole table of the adapter's has there."""
    config: Any
    config, stored = read_adapter(source, base)
    config.base_model_name_or_path, config.revision = base.name_or_path, None
    config.inference_mode, config.lora_dropout = False, settings.lora_dropout

    rows = config.trainable_token_indices or {}
    if not isinstance(rows, dict):
        rows = token_rows(base, rows, []) or {}
    adapted = [] if isinstance(config.target_modules, str) else config.target_modules or []
    more = token_rows(base, token_ids, [*adapted, *(config.modules_to_save or [])]) or {}
    joined = {name: list(dict.fromkeys([*rows.get(name, ()), *more.get(name, ())])) for name in rows | more}
    if joined != rows:
        config.trainable_token_indices = joined

    ends = base.get_input_embeddings(), base.get_output_embeddings()
    tables = tuple(path for path, module in base.named_modules() if module in ends)
    model = trainable_model(base, config)
    for name, fresh in get_peft_model_state_dict(model, save_embedding_layers=False).items():
        known = stored.get(name, fresh[:0] if "trainable_tokens_delta" in name else fresh)
        if token_ids and len(known) < len(fresh) and known.shape[1:] == fresh.shape[1:]:  # by the rows of new tokens
            stored[name] = torch.cat([known.to(fresh), fresh[len(known) :]])
        if name in stored and name.removesuffix(".weight").endswith(tables) and stored[name].shape == fresh.shape:
            stored[name][new_ids] = fresh[new_ids].to(stored[name])
    set_weights(model, stored, source)
    return model
