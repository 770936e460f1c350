"""Finds, loads and copies the tokenizer that the settings name."""

import logging
import shutil
from pathlib import Path

from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from qtrain.checkpoints.config import build_config, read_config
from qtrain.checkpoints.config_rules import MODEL_RULES, vetted
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.gguf_source import is_gguf, require_gguf_package
from qtrain.checkpoints.messages import brief_errors, library_errors_as
from qtrain.checkpoints.quip_official import OfficialQuipSettings
from qtrain.errors import QtrainError, located
from qtrain.training.settings import ModelSettings

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tokenizer(settings: ModelSettings) -> PreTrainedTokenizerBase:
    """A run saves its tokenizer, with the chat template that it was trained on."""
    adapter, template = getattr(settings, "adapter", None), getattr(settings, "chat_template", None)
    tokenizer = _tokenizer(adapter if adapter and _has_tokenizer(adapter) else _tokenizer_home(settings.model))
    if template:
        path = Path(template)
        is_file = path.suffix in (".jinja", ".j2", ".txt") or (path.is_file() and not is_gguf(path))
        tokenizer.chat_template = _read_template(path) if is_file else _tokenizer(template).chat_template
        if not tokenizer.chat_template:
            raise QtrainError(f"chat_template is {template}, which holds no template")
    return tokenizer


def copy_tokenizer(tokenizer: PreTrainedTokenizerBase, source: Folder, destination: Path) -> None:
    """As the source has it: `save_pretrained` would name classes that earlier releases of transformers lack."""
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    templates = [f"additional_chat_templates/{name}.jinja" for name in named]
    for name in {*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values(), *templates}:
        if path := source.find(name):
            (destination / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, destination / name)


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise QtrainError(f"chat_template {path} is not UTF-8 text; save it as that") from error


def _has_tokenizer(source: str) -> bool:
    return any(map(Folder(source).find, ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")))


def _tokenizer_home(model: str | None) -> str:
    """The official QuIP# layout leaves the tokenizer with the model that it was made from."""
    assert model is not None, "resolve the settings first"
    quantization = None if is_gguf(model) else read_config(Folder(model))[1]
    if not isinstance(quantization, OfficialQuipSettings) or not quantization.original_model or _has_tokenizer(model):
        return model
    logger.info(f"{model} has no tokenizer; until you copy one in, that of {quantization.original_model} serves.")
    return quantization.original_model


def _tokenizer(source: str) -> PreTrainedTokenizerBase:
    with located(source), brief_errors():
        if not is_gguf(source):
            return _folder_tokenizer(Folder(source))
        require_gguf_package()
        from qtrain.checkpoints.gguf import GgufCheckpoint

        return GgufCheckpoint(source).tokenizer()


def _config_for_tokenizer(folder: Folder) -> PreTrainedConfig | None:
    """Or transformers would build one from the file as it stands. An unknown model can still lend its template."""
    with located("config.json"):
        fields = vetted(folder.read_json("config.json") or {}, MODEL_RULES)
        if str(fields.get("model_type")) not in CONFIG_MAPPING:
            return None
        return build_config(fields | {"_name_or_path": folder.source})


def _folder_tokenizer(folder: Folder) -> PreTrainedTokenizerBase:
    config = _config_for_tokenizer(folder)
    if (folder.read_json("tokenizer_config.json") or {}).get("auto_map"):
        own_code = "its tokenizer has Python code of its own, and qtrain runs no remote code"
        if not any(map(folder.find, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
            raise QtrainError(f"{own_code}; use a version of the model that has a tokenizer.json")
        logger.warning(f"{folder.source}: {own_code}. transformers' class reads it, and may give other tokens.")

    with library_errors_as(fault := "cannot load its tokenizer"):
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder.source, config=config, trust_remote_code=False)
        except OSError as error:
            raise QtrainError(f"{fault}: {error}") from error
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers builds an empty one from the config
            raise QtrainError("there is no tokenizer (tokenizer.json); copy it from the original model")
        tokenizer("A trial, since some settings fail only in use.", verbose=False)
    return tokenizer
