"""What an adapter came from: finds its base and its run's data, and refuses a base that is not the one."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from peft import PeftConfig

from qtrain.checkpoints.checkpoint import Checkpoint
from qtrain.checkpoints.folder import Folder, at_revision, split_revision
from qtrain.checkpoints.folder_tokenizer import has_tokenizer
from qtrain.checkpoints.identity import Identity
from qtrain.checkpoints.record import Record
from qtrain.data.sources import matches
from qtrain.errors import QtrainError, located
from qtrain.settings import TrainSettings
from qtrain.training.adapter_files import read_adapter_config
from qtrain.training.output.hashes import sampled_digest
from qtrain.training.output.run_folder import STATE_FILE
from qtrain.training.output.settings_file import SETTINGS_FILE, read_settings_file
from qtrain.training.output.state import sampled_base_of

logger = logging.getLogger(__name__)

PATH_SETTINGS = ("model", "adapter", "teacher", "data", "eval_data", "chat_template")


@dataclasses.dataclass(frozen=True)
class Origin:
    """An adapter that another tool or an earlier release saved has no record, and only a run's has settings."""

    adapter: str
    config: PeftConfig
    record: Record | None
    run: dict[str, Any]

    @classmethod
    def of(cls, adapter: str) -> "Origin":
        config = read_adapter_config(adapter)
        with located(adapter):
            folder = Folder(adapter).or_cache()
            record, path = Record.read(folder), folder.find(SETTINGS_FILE)
        return cls(adapter, config, record, read_settings_file(path) if path else {})

    def base(self, given: str | None) -> str:
        """`given` is the user's choice. It is taken at the adapter's revision if it names none, and is the same id."""
        name = self.config.base_model_name_or_path
        if given and given != name:
            return given
        if not name:
            raise QtrainError(f"{self.adapter} does not name its base; pass --model")
        if not self.record or self.record.commit:
            return at_revision(name, self.record.commit if self.record else self.config.revision)
        if not Path(path := given or self.find(name)).expanduser().exists():  # nor is the Hub to be asked for it
            raise QtrainError(f"{self.adapter} was trained on {name}, which is not there now; pass --model")
        return path

    def find(self, source: str) -> str:
        """A run keeps its paths as they were typed, so a relative one starts where the run did, if it is there."""
        if not (self.record and self.record.started_in):
            return source
        folder = Path(self.adapter).expanduser()
        run = folder / ".." if (folder / STATE_FILE).exists() else folder
        path = os.path.normpath(run / self.record.started_in / source)
        return path if Path(path).exists() or matches(path) else source

    def rounding(self) -> str:
        if quantize := self.record.quantize if self.record else self.run.get("quantize"):
            return quantize
        logger.warning(
            f"{self.adapter} does not say how its base was rounded, so the base stays dense; --quantize sets that."
        )
        return "none"

    @property
    def max_length(self) -> int | None:
        return self.record.max_length if self.record else self.run.get("max_length")

    def base_differences(self, checkpoint: Checkpoint) -> str:
        """In words; empty if it is the base that the adapter was trained on, or if nothing says which that was."""
        if self.record:
            found = self.record.base.differences(Identity.of(checkpoint), not has_tokenizer(self.adapter))
            return ", and ".join(list(found)[:3])
        sampled = sampled_base_of(Path(self.adapter).expanduser())
        return "its files are others" if sampled and sampled != sampled_digest(checkpoint.weight_files()) else ""

    def warn_of_another_name(self, model: str) -> None:
        """All that can be checked of an adapter that has no record."""
        name = self.config.base_model_name_or_path
        if not self.record and name and Path(name).name != Path(split_revision(model)[0]).name:
            logger.warning(f"{self.adapter} was trained on {name}. Check that this base is a form of that one.")


def as_resumed(settings: TrainSettings, origin: Origin) -> TrainSettings:
    """With the run's inputs where it found them: from any folder, and at the same commit of a branch that has moved.

    It keeps its choice of adapting the experts, whatever memory there is now.
    """
    changes: dict[str, Any] = {}
    for name in PATH_SETTINGS:
        if (typed := getattr(settings, name)) and typed == origin.run.get(name):
            changes[name] = origin.find(typed) if isinstance(typed, str) else list(map(origin.find, typed))
    if settings.adapt_experts is None:
        changes["adapt_experts"] = origin.run.get("adapt_experts")
    if "model" in changes and origin.record and origin.record.commit:
        changes["model"] = at_revision(origin.run["model"], origin.record.commit)
    return dataclasses.replace(settings, **changes)


def current_folder_from(run: Path) -> str | None:
    """None where that would spell out a full path which the user did not type."""
    is_near = not run.is_absolute() or run.is_relative_to(Path.cwd())
    return os.path.relpath(Path.cwd(), run) if is_near else None


def as_typed(name: str, typed: str) -> str:
    """A loaded model's name, for the source `typed`. The name of a folder's only GGUF file stays."""
    typed = split_revision(typed)[0]
    file = Path(name).name
    return f"{typed.rstrip('/')}/{file}" if file.lower().endswith(".gguf") and Path(typed).name != file else typed
