"""A run's folder: its settings, metrics and checkpoints. docs/training.md describes the files."""

import dataclasses
import filecmp
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import yaml

from qtrain.errors import QtrainError
from qtrain.training.settings import TrainSettings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SETTINGS_FILE = "settings.yaml"
STATE_FILE = "state.pt"
CODEBOOK_FILE = "kv_codebook.safetensors"
_OUTDATED_CODEBOOK_FILE = "kv_codebook.outdated.safetensors"
_ADAPTER_FILE = "adapter_model.safetensors"
_METRICS_FILE = "metrics.jsonl"
_RUNS = Path("runs")
_CHECKPOINTS_KEPT = 2

# A resumed run may differ in these: none alters the updates already made. The data is compared by its tokens.
_MAY_CHANGE = {"output_dir", "resume", "epochs", "max_steps", "save_steps", "trackers"}
_MAY_CHANGE |= {"memory_gib", "gradient_checkpointing", "cuda_graphs", "backend"}
_MAY_CHANGE |= {"data", "data_subset", "data_split", "encoding", "chat_template"}
_MAY_CHANGE |= {"eval_data", "eval_split", "eval_steps", "sample_tokens", "kv_bits"}


def choose_folder(output_dir: str | None, resume: bool) -> Path:
    if output_dir is None:
        last = max(_numbered(_RUNS, "run-"), default=0)
        if resume and not last:
            raise QtrainError("there is no run under runs/ to resume; pass its --output_dir")
        output_dir = str(_RUNS / f"run-{last if resume else last + 1}")
    folder = Path(output_dir).expanduser()
    is_run = (folder / SETTINGS_FILE).is_file()
    if not (resume and is_run):
        require_unused(folder, ", or pass --resume to continue that run" if is_run else "")
    elif (folder / STATE_FILE).exists():
        raise QtrainError(f"{folder} is a checkpoint; to resume, pass its run's folder, {folder.resolve().parent}")
    elif last_checkpoint(folder) is None and (folder / "adapter_config.json").exists():
        raise QtrainError(f"{folder} has no checkpoint to resume from, and starting again would replace its adapter")
    return folder


def require_unused(folder: Path, advice: str = "") -> None:
    if folder.exists() and (not folder.is_dir() or any(path.suffix != ".partial" for path in folder.iterdir())):
        raise QtrainError(f"output_dir {folder} exists and is not empty; choose another{advice}")


def require_replaceable(folder: Path) -> None:
    """For a result that is built beside `folder`, and then takes its place."""
    require_unused(folder)
    if folder.exists() and (folder.resolve().is_mount() or folder.samefile(".") or any(folder.iterdir())):
        raise QtrainError(f"output_dir {folder} is in use, and cannot be replaced whole; name a new folder inside it")


def read_settings(folder: Path) -> dict[str, Any]:
    """What a run or checkpoint folder recorded; nothing, for any other folder."""
    return read_settings_file(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).is_file() else {}


def read_settings_file(path: Path) -> dict[str, Any]:
    """A run's settings, or a user's own file, which needs no format version."""
    try:
        settings = yaml.safe_load(path.expanduser().read_bytes()) or {}
    except yaml.YAMLError as error:
        raise QtrainError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise QtrainError(f"{path} must hold lines of the form `name: value`")
    check_version(settings.pop("format_version", FORMAT_VERSION), path)
    return {str(name): str(value) if isinstance(value, date) else value for name, value in settings.items()}


def write_settings(folder: Path, settings: TrainSettings) -> None:
    fields = {"format_version": FORMAT_VERSION} | dataclasses.asdict(settings)
    del fields["resume"], fields["output_dir"]  # so that the file can start a new run, as --config
    _replace_text(folder / SETTINGS_FILE, yaml.safe_dump(fields, sort_keys=False))


def check_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise QtrainError(f"{path} has format version {version}, but this release of qtrain reads {FORMAT_VERSION}")


def check_same_run(folder: Path, settings: TrainSettings) -> None:
    for name, recorded in read_settings(folder).items():
        if name not in _MAY_CHANGE and getattr(settings, name) != recorded:
            raise QtrainError(f"cannot resume {folder}: {name} was {recorded} and is now {getattr(settings, name)}")


def append_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with (folder / _METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(metrics) + "\n")


def rewind_metrics(folder: Path, step: int) -> None:
    """Forget the steps after a checkpoint, and a line that a crash cut short."""
    path = folder / _METRICS_FILE
    lines = path.read_text("utf-8").splitlines(keepends=True) if step and path.exists() else []
    _replace_text(path, "".join(line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step))


def last_checkpoint(folder: Path) -> Path | None:
    steps = _numbered(folder, "checkpoint-")
    return folder / f"checkpoint-{steps[-1]}" if steps else None


@contextmanager
def new_checkpoint(folder: Path, step: int) -> Iterator[Path]:
    with staged(folder / f"checkpoint-{step}") as staging:
        yield staging
    for old in _numbered(folder, "checkpoint-")[:-_CHECKPOINTS_KEPT]:
        shutil.rmtree(folder / f"checkpoint-{old}")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Fill a folder that takes its name only when it is whole and on disk."""
    staging = folder.resolve().with_name(folder.resolve().name + ".partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in staging.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file)
        staging.replace(folder.resolve())
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish(checkpoint: Path, folder: Path) -> None:
    """Copy a checkpoint's adapter and tokenizer to the top of the run's folder."""
    if (folder / CODEBOOK_FILE).exists() and not filecmp.cmpfiles(checkpoint, folder, [_ADAPTER_FILE], False)[0]:
        (folder / CODEBOOK_FILE).replace(folder / _OUTDATED_CODEBOOK_FILE)
        logger.warning(f"{CODEBOOK_FILE} was made for the earlier adapter, and is now {_OUTDATED_CODEBOOK_FILE}.")
    for path in checkpoint.iterdir():
        if path.is_dir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
        elif path.name not in (STATE_FILE, SETTINGS_FILE):
            Path(shutil.copyfile(path, folder / f"{path.name}.partial")).replace(folder / path.name)


def _replace_text(path: Path, text: str) -> None:
    staging = path.with_name(path.name + ".partial")
    staging.write_text(text, "utf-8")
    staging.replace(path)


def _numbered(folder: Path, prefix: str) -> list[int]:
    matches = (re.fullmatch(rf"{prefix}(0|[1-9]\d*)", path.name) for path in folder.glob(f"{prefix}*"))
    return sorted(int(match[1]) for match in matches if match)
