"""Settings as YAML: a user's --config, and what a run records."""

import dataclasses
import logging
from collections import Counter
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from qtrain.durable import keep_a_copy, write_file
from qtrain.errors import QtrainError, one_line
from qtrain.settings import TrainSettings
from qtrain.training.output.version import FORMAT_VERSION, check_version

logger = logging.getLogger(__name__)

SETTINGS_FILE = "settings.yaml"
_OF_ONE_LAUNCH = ("output_dir", "resume", "allow_other_data")

# A resumed run may differ in these: none alters the updates already made. Data and models are compared by content.
_MAY_CHANGE = {"output_dir", "model", "resume", "epochs", "max_steps", "save_steps", "save_minutes", "trackers"}
_MAY_CHANGE |= {"memory_gib", "gradient_checkpointing", "cuda_graphs", "backend", "shard_over", "expert_parallel"}
_MAY_CHANGE |= {"data", "data_subset", "data_split", "encoding", "columns", "chat_template"}
_MAY_CHANGE |= {"eval_data", "eval_split", "eval_steps", "sample_tokens", "kv_bits", "teacher", "teacher_backend"}
_MAY_CHANGE |= {"adapter", "allow_other_base", "data_weights", "keep_best", "patience", "project", "run_name"}
_ADDED = ("new_tokens", "embedding_learning_rate", "warmup_ratio")  # which the first files of version 1 lack


def read_settings_file(path: Path, is_recorded: bool = False) -> dict[str, Any]:
    """Only a file that a run recorded must have a format version."""
    content = path.expanduser().read_bytes()
    try:
        settings, tree = yaml.safe_load(content) or {}, yaml.compose(content, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # a date such as 2025-13-01 gives the second
        raise QtrainError(f"{path} is not valid YAML: {_yaml_fault(error)}") from error
    if not isinstance(settings, dict):
        raise QtrainError(f"{path} must hold lines of the form `name: value`")
    counts = Counter(name.value for name, _ in tree.value) if tree and settings else {}
    if repeated := [name for name, count in counts.items() if count > 1]:  # PyYAML would keep the last, in silence
        raise QtrainError(f"{path} sets {repeated[0]} more than once; keep one")
    check_version(settings.pop("format_version", None if is_recorded else FORMAT_VERSION), path)
    return {str(name): str(value) if isinstance(value, date) else value for name, value in settings.items()}


def write_settings(folder: Path, settings: TrainSettings) -> None:
    """A file that says the same already stays. Of another that has gained comments, a copy is kept."""
    path, fields = folder / SETTINGS_FILE, recorded_fields(settings)
    if path.exists():
        if (earlier := read_settings_file(path)) == fields:
            return
        if path.read_bytes() != _as_yaml(earlier):
            logger.warning(f"{path} had been edited; that version is now {keep_a_copy(path, 'edited').name}.")
    write_file(path, _as_yaml(fields))


def recorded_fields(settings: TrainSettings) -> dict[str, Any]:
    """Without the folder, so that they can start a new run, as --config."""
    return {name: value for name, value in dataclasses.asdict(settings).items() if name not in _OF_ONE_LAUNCH}


def check_same_run(checkpoint: Path, settings: TrainSettings) -> None:
    """Against the checkpoint's copy, since the run's own file is where a user would make a change."""
    path, now = checkpoint / SETTINGS_FILE, dataclasses.asdict(settings)
    since_added = {name: vars(TrainSettings)[name] for name in _ADDED}
    for name, recorded in (since_added | read_settings_file(path, is_recorded=True)).items():
        if name not in now:
            raise QtrainError(f"{path} sets {name}, which is no setting")
        if name not in _MAY_CHANGE and now[name] != recorded:
            raise QtrainError(f"cannot resume {checkpoint}: {name} was {recorded} and is now {now[name]}")


def _as_yaml(fields: dict[str, Any]) -> bytes:
    return yaml.safe_dump({"format_version": FORMAT_VERSION} | fields, sort_keys=False).encode()


def _yaml_fault(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}".replace("character '\\t'", "a tab")
    if isinstance(error, yaml.reader.ReaderError):
        return f"{error.reason} at position {error.position}; save it as UTF-8"
    return one_line(error)
