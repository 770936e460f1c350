"""What an adapter records of its base and its training, in a file beside it. docs/adapters.md describes that."""

import copy
import dataclasses
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel

from qtrain.attachments import attach, attached
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.identity import Identity
from qtrain.durable import write_json
from qtrain.errors import QtrainError
from qtrain.model_parts import is_classifier

RECORD_FILE = "qtrain.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    base: Identity
    commit: str | None  # of a base on the Hub
    quantize: str
    stop_tokens: list[int] = field(default_factory=list)
    # Only our trainer knows the rest.
    step: int | None = None
    max_length: int | None = None  # at which rows were cut, if they were
    layout: str | None = None  # "chat" if any row was in the chat template, else "raw"
    held_out: str | None = None  # a hash of the rows that the run began by holding out, if they were a share
    started_in: str | None = None  # the folder that its relative paths start from, as seen from the run's

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION} | dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        """None for an adapter that another tool, or an earlier release, saved."""
        if (fields := folder.read_json(RECORD_FILE)) is None:
            return None
        if (version := fields.pop("format_version", None)) != FORMAT_VERSION:
            raise QtrainError(f"{RECORD_FILE} has format version {version}, but this qtrain reads {FORMAT_VERSION}")
        base = fields.get("base")
        if not (_fits(fields, _RECORD_TYPES) and _fits(base, _BASE_TYPES) and _are_ids(fields["stop_tokens"])):
            raise QtrainError(f"{RECORD_FILE} is damaged; restore it, or remove it and pass --quantize")
        return cls(base=Identity(**fields.pop("base")), **fields)


_BASE_TYPES = {"weights": str, "config": dict, "tokenizer": str | None}
_RECORD_TYPES: dict[str, Any] = {"base": dict, "commit": str | None, "quantize": str, "stop_tokens": list}
_RECORD_TYPES |= {"step": int | None, "max_length": int | None, "layout": str | None, "started_in": str | None}
_RECORD_TYPES |= {"held_out": str | None}


def _fits(fields: Any, types: dict[str, Any]) -> bool:
    has_all = isinstance(fields, dict) and fields.keys() == types.keys()
    return has_all and all(isinstance(fields[name], kind) for name, kind in types.items())


def _are_ids(values: list[Any]) -> bool:
    return all(type(value) is int and 0 <= value < 2**31 for value in values)


def keep_record(model: PreTrainedModel, record: Record) -> None:
    """Have PEFT write `record` beside every adapter that it saves from this base."""
    attach(model, record)
    model.register_state_dict_pre_hook(_attach_record)  # for an adapter that transformers itself has added
    _follow_peft_models()


def record_of(model: PreTrainedModel) -> Record:
    """Of a base that qtrain loaded, with the stop tokens that it has now."""
    record = attached(model, Record)
    assert record is not None
    return dataclasses.replace(record, stop_tokens=stop_tokens_of(model))


def stop_tokens_of(model: PreTrainedModel) -> list[int]:
    stops = None if is_classifier(model) else model.generation_config.eos_token_id
    return [token for token in ([stops] if isinstance(stops, int) else stops or []) if token >= 0]


def update_record(model: PreTrainedModel, **changes: Any) -> None:
    attach(model, dataclasses.replace(record_of(model), **changes))


@cache
def _follow_peft_models() -> None:
    """Given a gathered state, as under ZeRO-3, a PEFT model saves without asking its base for anything. Nor does it
    tell the base that it wraps it, but torch announces each new child."""

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        is_peft_model = name == "base_model" and hasattr(type(parent), "get_base_model")
        if is_peft_model and child is not None and any(attached(part, Record) for part in child.modules()):
            vars(parent)["save_pretrained"] = partial(_save_adapters, parent)

    nn.modules.module.register_module_module_registration_hook(on_new_child)


def _save_adapters(adapted: Any, *args: Any, **kwargs: Any) -> None:
    _attach_record(adapted.get_base_model())
    type(adapted).save_pretrained(adapted, *args, **kwargs)


def _attach_record(model: PreTrainedModel, *_: object) -> None:
    """PEFT has no hook for saving, but has each adapter's config write itself into that adapter's folder. So these
    configs, and no others, get a method that writes the record too."""
    if attached(model, Record):
        for config in getattr(model, "peft_config", {}).values():
            config.save_pretrained = partial(_save_config, config, config.base_model_name_or_path, record_of(model))


def _save_config(config: Any, base: str | None, record: Record, save_directory: str | Path, **options: Any) -> None:
    saved = copy.copy(config)
    # A config can serve another model later, and PEFT then renames its base.
    if is_same_base := base in (config.base_model_name_or_path, None):
        saved.revision = record.commit or config.revision  # which stock PEFT follows too
    type(config).save_pretrained(saved, save_directory, **options)
    if is_same_base:
        record.write(Path(save_directory))
