"""Finds and loads the tokenizer that the settings name."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.folder_tokenizer import has_tokenizer, read_folder_tokenizer, tokenizer_home
from qtrain.checkpoints.gguf_source import is_gguf, require_gguf_package
from qtrain.checkpoints.hub import pinned_revisions
from qtrain.checkpoints.messages import brief_errors
from qtrain.errors import QtrainError, located
from qtrain.settings import ModelSettings


@pinned_revisions()
def load_tokenizer(settings: ModelSettings, checkpoint: Path | None = None) -> PreTrainedTokenizerBase:
    """A run saves its tokenizer, with the chat template that it was trained on, and resumes with `checkpoint`'s."""
    adapter = str(checkpoint) if checkpoint else getattr(settings, "adapter", None)
    template = getattr(settings, "chat_template", None)
    tokenizer = read_tokenizer(adapter if adapter and has_tokenizer(adapter) else tokenizer_home(str(settings.model)))
    if template:
        path = Path(template)
        is_file = path.suffix in (".jinja", ".j2", ".txt") or (path.is_file() and not is_gguf(path))
        tokenizer.chat_template = _read_template(path) if is_file else read_tokenizer(template).chat_template
        if not tokenizer.chat_template:
            raise QtrainError(f"chat_template is {template}, which holds no template")
    return tokenizer


@pinned_revisions()
def read_tokenizer(source: str) -> PreTrainedTokenizerBase:
    """That of a folder, a Hub repository or a GGUF file."""
    with located(source), brief_errors():
        if not is_gguf(source):
            return read_folder_tokenizer(Folder(source))
        require_gguf_package()
        from qtrain.checkpoints.gguf import GgufCheckpoint

        return GgufCheckpoint(source).tokenizer()


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise QtrainError(f"chat_template {path} is not UTF-8 text; save it as that") from error
