"""The tokenizer in a folder, which gives the tokens of its tokenizer.json.

A model's own class in transformers takes only the vocabulary from that file, and splits text in its own way. So the
file is read by the generic class, and is written for it.
"""

import inspect
import json
import logging
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from qtrain.checkpoints.config import build_config, read_config
from qtrain.checkpoints.config_rules import MODEL_RULES, vetted
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.gguf_source import is_gguf
from qtrain.checkpoints.messages import library_errors_as
from qtrain.checkpoints.quip_official import OfficialQuipSettings
from qtrain.durable import write_json
from qtrain.errors import QtrainError, located

logger = logging.getLogger(__name__)

_BACKEND, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_FILES = (_BACKEND, _SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_TEMPLATES = "additional_chat_templates/"
_VOCABULARIES = ("tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json", "merges.txt")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
# In transformers 4 these put add_bos_token and add_eos_token before the file, so their publishers left it as it was.
_FRAMED_BY_SETTINGS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "GPTNeoXTokenizer", "CohereTokenizer")
# Saved by transformers, but about one load, or one class.
_NOT_SAVED = ("auto_map", "backend", "is_local", "local_files_only", "trust_remote_code", "vocab_file", "merges_file")
_NO_TOKENIZER = "there is no tokenizer (tokenizer.json); copy it from the original model"


def read_folder_tokenizer(folder: Folder) -> PreTrainedTokenizerBase:
    config, settings = _config_for_tokenizer(folder), folder.read_json(_SETTINGS) or {}
    with library_errors_as(fault := "cannot load its tokenizer"):
        try:
            tokenizer = (_from_backend if folder.find(_BACKEND) else _from_vocabulary)(folder, config, settings)
        except OSError as error:
            raise QtrainError(f"{fault}: {error}") from error
        tokenizer("A trial, since some settings fail only in use.", verbose=False)
    return tokenizer


def _config_for_tokenizer(folder: Folder) -> PreTrainedConfig | None:
    """Or transformers would build one from the file as it stands. An unknown model can still lend its template."""
    with located("config.json"):
        fields = vetted(folder.read_json("config.json") or {}, MODEL_RULES)
        return build_config(fields) if str(fields.get("model_type")) in CONFIG_MAPPING else None


def _from_backend(folder: Folder, config: PreTrainedConfig | None, settings: dict[str, Any]) -> PreTrainedTokenizerFast:
    """The class that is named lends only the settings that the files leave out, such as GPT-2's end token."""
    name = _class_name(config, settings)
    named = tokenizer_class_from_name(name) or PreTrainedTokenizerFast
    side = settings.get("padding_side", named.padding_side)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(_fetch(folder, _FILES), padding_side=side)

    defaults = inspect.signature(named.__init__).parameters
    for role in _ROLES:
        token = defaults[role].default if role in defaults and role not in tokenizer.init_kwargs else None
        if isinstance(token, str) and tokenizer.backend_tokenizer.token_to_id(token) is not None:
            setattr(tokenizer, role, token)
            if token not in tokenizer.added_tokens_encoder:
                tokenizer.add_tokens(token, special_tokens=True)
    if name in _FRAMED_BY_SETTINGS or settings.get("auto_map"):
        _frame(tokenizer, settings)
    return tokenizer


def _from_vocabulary(
    folder: Folder, config: PreTrainedConfig | None, settings: dict[str, Any]
) -> PreTrainedTokenizerBase:
    """Without a tokenizer.json, only the class knows how text is split."""
    if settings.get("auto_map"):
        raise QtrainError(
            "its tokenizer has Python code of its own, and qtrain runs no remote code; use a version of the model "
            "that has a tokenizer.json"
        )
    named = tokenizer_class_from_name(_class_name(config, settings)) or PreTrainedTokenizerFast
    for name in {*_VOCABULARIES, *named.vocab_files_names.values()}:
        folder.or_cache(_VOCABULARIES).find(name)
    home = _fetch(folder, (*_FILES, "config.json"))
    tokenizer = AutoTokenizer.from_pretrained(home, config=config, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers builds an empty one from the config
        raise QtrainError(_NO_TOKENIZER)
    return tokenizer


def _class_name(config: PreTrainedConfig | None, settings: dict[str, Any]) -> str:
    usual = TOKENIZER_MAPPING_NAMES.get(config.model_type) if config else None
    name = settings.get("tokenizer_class") or getattr(config, "tokenizer_class", None) or usual or "TokenizersBackend"
    return str(name).removesuffix("Fast")


def _fetch(folder: Folder, names: tuple[str, ...]) -> Path:
    """Returns the local folder that then holds those of `names` that exist, and the named chat templates."""
    for name in folder.or_cache((_BACKEND, *_VOCABULARIES)).names():
        if name.startswith(_TEMPLATES):
            folder.find(name)
    if not (paths := [path for name in names if (path := folder.find(name))]):
        raise QtrainError(_NO_TOKENIZER)
    return paths[0].parent


def _frame(tokenizer: PreTrainedTokenizerFast, settings: dict[str, Any]) -> None:
    """Put the start and end tokens around a text where the settings disagree with the file."""
    is_added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"] or [0]
    given = {"add_bos_token": bool(is_added[0]), "add_eos_token": bool(is_added[-1])}
    if (asked := {key: settings[key] for key in given if isinstance(settings.get(key), bool)}).items() - given.items():
        for key, value in (given | asked).items():
            setattr(tokenizer, key, value)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, destination: Path) -> None:
    """So that `AutoTokenizer` gives the same tokens, in transformers 4 too. Write a model's config.json first."""
    tokenizer.save_pretrained(destination)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):  # it has no tokenizer.json, and needs its class
        return
    saved = Folder(destination).read_json(_SETTINGS) or {}
    saved.pop("extra_special_tokens", None)  # a list, on which transformers 4 fails
    settings = {key: value for key, value in saved.items() if key not in _NOT_SAVED} | _portable_settings(tokenizer)
    write_json(destination / _SETTINGS, settings)
    if (destination / "config.json").exists():
        stock = AutoTokenizer.from_pretrained(destination, trust_remote_code=False)
        # Beside some configs, such as Qwen2's, transformers overrules the class. This key makes that class keep the
        # file's splitting. It permits nothing: only an argument can, and there is no code to run.
        if _splitting(stock) != _splitting(tokenizer):
            write_json(destination / _SETTINGS, settings | {"trust_remote_code": True})


def _portable_settings(tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    """Under the names that transformers 4 and 5 both read, and with nothing left to either's defaults."""
    pre_tokenizer = json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
    named = tokenizer.special_tokens_map
    unusual = {role: named[role] for role in named if role not in PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES}
    return {
        **{role: named.get(role) for role in _ROLES},
        **({"extra_special_tokens": unusual} if unusual else {}),  # in 5.17 it hides additional_special_tokens
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": {
            index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()
        },
        "additional_special_tokens": list(map(str, tokenizer.extra_special_tokens)),
        "add_prefix_space": pre_tokenizer.get("add_prefix_space", False),
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": tokenizer.padding_side,
    }


def _splitting(tokenizer: PreTrainedTokenizerFast) -> list[Any]:
    """The steps from text to tokens, without the fields that are unset, or that only move offsets."""
    steps = json.loads(
        tokenizer.backend_tokenizer.to_str(),
        object_hook=lambda fields: {key: value for key, value in fields.items() if value and key != "trim_offsets"},
    )
    return [steps.get(name) for name in ("normalizer", "pre_tokenizer", "model")]


def has_tokenizer(source: str) -> bool:
    return any(map(Folder(source).find, ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")))


def tokenizer_home(model: str) -> str:
    """The official QuIP# layout leaves the tokenizer with the model that it was made from."""
    quantization = None if is_gguf(model) else read_config(Folder(model))[1]
    if not isinstance(quantization, OfficialQuipSettings) or not quantization.original_model or has_tokenizer(model):
        return model
    logger.info(f"{model} has no tokenizer; until you copy one in, that of {quantization.original_model} serves.")
    return quantization.original_model
