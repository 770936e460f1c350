"""The `qtrain` command."""

import argparse
import importlib
import logging
import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import jsonargparse

from qtrain.errors import QtrainError
from qtrain.training import run_folder
from qtrain.training.settings import (
    CalibrateKvSettings,
    EvalSettings,
    GenerateSettings,
    InspectSettings,
    MergeSettings,
    QuantizeSettings,
    ShowDataSettings,
    TrainSettings,
)

logger = logging.getLogger("qtrain")

# Each command's settings, and where its function is. That is imported late, so that help and typos come at once.
_COMMANDS: dict[str, tuple[type, str, str]] = {
    "train": (TrainSettings, "qtrain.training.loop", "train"),
    "data": (ShowDataSettings, "qtrain.training.commands", "show_data"),
    "eval": (EvalSettings, "qtrain.training.commands", "evaluate"),
    "generate": (GenerateSettings, "qtrain.training.commands", "generate"),
    "merge": (MergeSettings, "qtrain.training.merging", "merge_adapter"),
    "quantize": (QuantizeSettings, "qtrain.training.quantizing", "quantize"),
    "calibrate-kv": (CalibrateKvSettings, "qtrain.training.calibrating_kv", "calibrate_kv"),
    "inspect": (InspectSettings, "qtrain.training.inspecting", "inspect"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    command, flags = _choose_command(sys.argv[1:] if arguments is None else list(arguments))
    kind, module, function = _COMMANDS[command]
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning(f"Warning: {message}")
            settings = _parse_settings(command, kind, flags)
            getattr(importlib.import_module(module), function)(settings)
    except BrokenPipeError:  # as after `qtrain data | head`
        sys.stdout = None
    except (QtrainError, OSError) as error:
        sys.exit(f"qtrain {command}: error: {error}")
    finally:
        logger.removeHandler(handler)


def _choose_command(arguments: list[str]) -> tuple[str, list[str]]:
    summaries = "\n".join(f"  {name:14}{kind.__doc__}" for name, (kind, _, _) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="qtrain", epilog=f"commands:\n{summaries}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=_COMMANDS, help="each has its own --help")
    return parser.parse_args(arguments[:1]).command, arguments[1:]


def _parse_settings(command: str, kind: type, flags: list[str]) -> Any:
    """Flags override the file that --config names, which overrides a resumed run's own settings."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = jsonargparse.ArgumentParser(prog=f"qtrain {command}", exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--config", help="A YAML file of settings. Flags override it.")
    parser.add_class_arguments(kind)
    flags, settable = _spell_out(kind, flags), [field for field in fields(kind) if field.init]

    def parse(stored: dict[str, Any]) -> dict[str, Any]:
        try:
            parsed = parser.parse_args(flags, namespace=jsonargparse.Namespace(**stored))
        except argparse.ArgumentError as error:
            raise QtrainError(" ".join(str(error).split())) from error
        return {field.name: parsed[field.name] for field in settable}

    configs = [flag.removeprefix("--config=") for flag in flags if flag.startswith("--config=")]
    stored = {name: value for path in configs for name, value in run_folder.read_settings_file(Path(path)).items()}
    given = parse(stored)
    if given.get("resume"):
        try:
            folder = run_folder.choose_folder(given["output_dir"], resume=True)
        except QtrainError:  # the trainer raises it again, once it can stop the other processes too
            folder = None
        recorded = run_folder.read_settings(folder) if folder else {}
        if any(flag.startswith("--epochs=") for flag in flags):
            recorded.pop("max_steps", None)  # or the old length would overrule the new one
        given = parse(recorded | stored)
    if empty := [field.name for field in settable if given[field.name] is None and field.default is not None]:
        raise QtrainError(f"{empty[0]} has no value")
    return kind(**given)


def _spell_out(kind: type, flags: list[str]) -> list[str]:
    """Accept a bare `--resume` for `--resume=true`, and `a,b` for the list `[a,b]`."""
    types = {f"--{field.name}": field.type for field in fields(kind)} | {"--config": str}
    pending, spelt = list(flags), []
    while pending:
        flag, equals, value = pending.pop(0).partition("=")
        if flag in types and not equals:
            if types[flag] is bool and (not pending or pending[0].startswith("--")):
                equals, value = "=", "true"
            elif pending and not pending[0].startswith("--"):
                equals, value = "=", pending.pop(0)
        if types.get(flag) == list[str] and equals and not value.startswith("["):
            value = f"[{value}]"
        spelt.append(flag + equals + value)
    return spelt
