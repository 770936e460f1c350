"""Which folder a command may write, and the checkpoints in a run's. docs/training.md describes the files."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qtrain.durable import LOCK_FILE, PARTIAL, remove_folder, staged, sync
from qtrain.errors import QtrainError, writing
from qtrain.training.output.metrics import METRICS_FILE
from qtrain.training.output.settings_file import SETTINGS_FILE, read_settings_file

STATE_FILE = "state.pt"
CODEBOOK_FILE = "kv_codebook.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
CARD_FILE = "README.md"
_RUNS = Path("runs")
_CHECKPOINTS_KEPT = 2


def choose_folder(output_dir: str | None, resume: bool) -> Path:
    """A run to resume may have been killed before it made its folder."""
    if output_dir is None:
        last = max(_numbered(_RUNS, "run-"), default=0)
        output_dir = str(_RUNS / f"run-{last if resume and last else last + 1}")
    folder = Path(output_dir).expanduser()
    is_run = (folder / SETTINGS_FILE).is_file()
    if not (resume and is_run):
        require_unused(folder, ", or pass --resume to continue that run" if is_run else "")
    elif (folder / STATE_FILE).exists():
        raise QtrainError(f"{folder} is a checkpoint; to resume, pass its run's folder, {folder.resolve().parent}")
    elif last_checkpoint(folder) is None and (folder / ADAPTER_CONFIG_FILE).exists():
        raise QtrainError(f"{folder} has no checkpoint to resume from, and starting again would replace its adapter")
    return folder


def make_next_folder() -> Path:
    """Runs that start together get a number each."""
    _RUNS.mkdir(exist_ok=True)
    while True:
        try:
            (folder := _RUNS / f"run-{max(_numbered(_RUNS, 'run-'), default=0) + 1}").mkdir()
        except FileExistsError:
            continue
        sync(_RUNS)
        return folder


def require_unused(folder: Path, advice: str = "") -> None:
    if folder.exists() and not folder.is_dir():
        raise QtrainError(f"output_dir {folder} is a file; name a new or empty folder")
    if folder.exists() and any(path.suffix != PARTIAL and path.name != LOCK_FILE for path in folder.iterdir()):
        raise QtrainError(f"output_dir {folder} exists and is not empty; choose another{advice}")


def require_writable(folder: Path) -> None:
    """To be asked before a model is loaded."""
    for path in (folder.resolve(), *folder.resolve().parents):
        if path.name.startswith("checkpoint-") and (path / STATE_FILE).exists():
            raise QtrainError(f"{path} is a checkpoint, which its run deletes when it goes on; write somewhere else")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise QtrainError(f"output_dir cannot be inside {nearest}, which is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise QtrainError(f"{nearest} is read-only; choose another output_dir")


def require_replaceable(folder: Path) -> None:
    """For a result that is built beside `folder`, and then takes its place."""
    require_unused(folder)
    if folder.exists() and (folder.resolve().is_mount() or folder.samefile(".") or any(folder.iterdir())):
        raise QtrainError(f"output_dir {folder} is in use, and cannot be replaced whole; name a new folder inside it")
    require_writable(folder.resolve().parent)


def read_settings(folder: Path) -> dict[str, Any]:
    """What a run or checkpoint folder recorded; nothing, for any other folder.

    The last checkpoint supplies any line that the run's own file has lost.
    """
    paths = [each / SETTINGS_FILE for each in (last_checkpoint(folder), folder) if each]
    files = [read_settings_file(path, is_recorded=True) for path in paths if path.is_file()]
    return {name: value for settings in files for name, value in settings.items()}


def last_checkpoint(folder: Path) -> Path | None:
    steps = _numbered(folder, "checkpoint-")
    return folder / f"checkpoint-{steps[-1]}" if steps else None


def has_checkpoint(folder: Path, step: int) -> bool:
    return step in _numbered(folder, "checkpoint-")


@contextmanager
def new_checkpoint(folder: Path, step: int) -> Iterator[Path]:
    with writing(folder / METRICS_FILE):
        sync(folder / METRICS_FILE)  # a resumed run will not write those lines again
    with staged(folder / f"checkpoint-{step}") as staging:
        yield staging


def first_saved(folder: Path, steps: Iterable[int]) -> int | None:
    saved = _numbered(folder, "checkpoint-")
    return next((step for step in steps if step in saved), None)


def prune(folder: Path, best_first: Iterable[int] = ()) -> None:
    """Remove old checkpoints but for the best, and what a crash left of any."""
    for remains in folder.glob(f"checkpoint-*{PARTIAL}"):
        shutil.rmtree(remains)
    for old in sorted(set(_numbered(folder, "checkpoint-")[:-_CHECKPOINTS_KEPT]) - {first_saved(folder, best_first)}):
        remove_folder(folder / f"checkpoint-{old}")


def _numbered(folder: Path, prefix: str) -> list[int]:
    matches = (re.fullmatch(rf"{prefix}(0|[1-9]\d*)", path.name) for path in folder.glob(f"{prefix}*"))
    return sorted(int(match[1]) for match in matches if match)
