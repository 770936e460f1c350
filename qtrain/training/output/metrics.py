"""A run's metrics.jsonl: a line for each step, and one for each evaluation."""

import json
import logging
import math
from pathlib import Path
from typing import Any

from qtrain.durable import keep_a_copy, write_file
from qtrain.errors import writing
from qtrain.training.output.version import FORMAT_VERSION, check_version

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"

Line = dict[str, Any]


def append_metrics(folder: Path, line: Line) -> None:
    with writing(path := folder / METRICS_FILE), path.open("ab") as file:
        file.write(_encode(line))


def read_metrics(folder: Path) -> list[Line]:
    return [line for line in _read(folder / METRICS_FILE) if line]


def rewind_metrics(folder: Path, step: int, evaluates_again: bool) -> None:
    """Forget what came after the checkpoint at `step`, a line that a crash cut short included."""
    lines = _read(path := folder / METRICS_FILE)
    if not step and lines and not (lines[0] or {}).get("format_version") and path.read_bytes().count(b"\n"):
        logger.warning(f"{path} was not this run's; it is now {keep_a_copy(path, 'earlier').name}.")
    elif step and None in lines[:-1]:
        copy = keep_a_copy(path, "damaged")
        logger.warning(
            f"{path}: left out line {lines.index(None) + 1} and any other damaged one; {copy.name} has them."
        )
    kept = [line for line in lines if step and line and line["step"] <= step]
    if evaluates_again:
        kept = [line for line in kept if not (line["step"] == step and "eval_loss" in line)]
    write_file(folder / METRICS_FILE, b"".join(map(_encode, kept)))


def _encode(line: Line) -> bytes:
    """JSON has no NaN."""
    finite = {name: value if value is None or math.isfinite(value) else None for name, value in line.items()}
    return f"{json.dumps(finite | {'format_version': FORMAT_VERSION})}\n".encode()


def _read(path: Path) -> list[Line | None]:
    """None stands for a damaged line."""
    return [_decode(text, path) for text in path.read_bytes().splitlines() if text.strip()] if path.exists() else []


def _decode(text: bytes, path: Path) -> Line | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict):
        return None
    check_version(line.get("format_version", 1), path)  # the first lines of version 1 did not say so
    is_sound = type(line.get("step")) is int and all(type(value) in (int, float, type(None)) for value in line.values())
    return line if is_sound else None
