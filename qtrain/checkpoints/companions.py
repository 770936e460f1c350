"""The small files that go with a checkpoint's weights, which every model that is made from it needs too."""

from pathlib import Path
from typing import Any

from qtrain.checkpoints.config_rules import MODEL_RULES, vetted
from qtrain.checkpoints.folder import Folder
from qtrain.durable import write_file, write_json

_COMPANIONS = (
    "generation_config.json",
    *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
    *("processor_config.json", "chat_template.json"),
)


def write_companions(source: Folder, destination: Path, config: dict[str, Any]) -> None:
    """`config` is the source's own, changed only where it must be: as transformers would save it, earlier releases
    and other readers take its RoPE settings for the defaults."""
    files = {name: content for name in _COMPANIONS if (content := source.or_cache().read_json(name))}
    for name, content in (files | {"config.json": vetted(config, MODEL_RULES)}).items():
        content.pop("auto_map", None)  # it names code that was neither run nor copied
        write_json(destination / name, content)
    if vocabulary := source.or_cache().find("tokenizer.model"):  # llama.cpp's converter reads SentencePiece's own
        write_file(destination / "tokenizer.model", vocabulary)


def set_vocabulary(config: dict[str, Any], before: Any, after: Any) -> None:
    """As far as new tokens have grown the tables. The two are the base's config and the merged model's."""
    sizes = [vars(each.get_text_config()) for each in (before, after)]
    for name, size in sizes[1].items():
        if name.startswith("vocab_size") and size != sizes[0].get(name):
            (config.get("text_config") or config)[name] = size


def set_everywhere(config: dict[str, Any], name: str, value: Any) -> None:
    """Some readers look at the top, and others in a multimodal model's text config."""
    for fields in (config, config.get("text_config") or {}):
        fields[name] = value
