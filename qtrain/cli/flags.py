"""Turns a command's flags, and the files that they name, into its settings."""

import argparse
import difflib
import json
import re
import typing
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any

import jsonargparse

from qtrain.errors import QtrainError, located, one_line
from qtrain.training.output import run_folder
from qtrain.training.output.settings_file import read_settings_file

_TYPE_NAMES = {
    int: "a whole number, such as 1000",
    float: "a number, such as 0.0002 or 2e-4",
    bool: "true or false",
    str: "text; in YAML, quote it",
    list[str]: "a list of names, such as a,b",
    list[float]: "a list of numbers, such as 1,0.5",
}
_TAKE_FILES = ("--data", "--eval_data")
_TEXTS = {"new_tokens"}  # which may look like any YAML
_LISTS = (list[str], list[float])
# Brackets may enclose a whole list, or be a wildcard's, as in layers.[0,1].
_IN_BRACKETS, _NAME = re.compile(r"\[((?:[^][]|\[[^][]*\])*)\]"), re.compile(r"(?:\[[^][]*\]|[^,])+")


def parse_settings(command: str, kind: type, flags: list[str]) -> Any:
    """Flags override the file that --config names, which overrides a resumed run's own settings."""
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = jsonargparse.ArgumentParser(prog=f"qtrain {command}", exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--config", help="A YAML file of settings. Flags override it.")
    parser.add_class_arguments(kind)
    settable = [field for field in fields(kind) if field.init]
    types: dict[str, Any] = {field.name: field.type for field in settable}
    flags = _spell_out(types | {"config": str}, flags)
    named = [flag.partition("=") for flag in flags if flag.startswith("--")]
    _require_known((name[2:] for name, _, _ in named), [*types, "config", "help"], prefix="--")
    repeated, flagged = _repeated(named, types), {name[2:].removesuffix("+") for name, _, _ in named}
    rest = [flag for flag in flags if flag.partition("=")[0][2:].removesuffix("+") not in repeated.keys() & _TEXTS]

    def parse(stored: dict[str, Any]) -> dict[str, Any]:
        texts = {name: stored[name] for name in stored if _is_text(stored[name], types[name]) and name not in flagged}
        stored = {name: _listed(value, types[name]) for name, value in stored.items() if name not in texts}
        try:
            parsed = parser.parse_args(rest, namespace=jsonargparse.Namespace(**stored))
        except argparse.ArgumentError as error:
            raise QtrainError(_in_plain_words(error, types)) from error
        given = {name: parsed[name] for name in types} | texts | repeated
        for name in types.keys() - {"prompt", "new_tokens"}:
            for value in given[name] if isinstance(given[name], list) else [given[name]]:
                _require_home(name, value)
        return given

    stored: dict[str, Any] = {}
    for path in (value for name, equals, value in named if name == "--config" and equals):
        _require_home("config", path)
        stored |= read_settings_file(Path(path))
        with located(path):
            _require_known(stored, list(types))
    if any(name == "--epochs" for name, _, _ in named):
        stored["max_steps"] = None  # or a stored length would overrule the new one
    given = parse(stored)
    if given.get("resume"):
        recorded = _recorded(given["output_dir"], list(types))
        if "epochs" in stored:
            recorded.pop("max_steps", None)
        with located("resuming with the run's settings.yaml"):
            given = parse(recorded | stored)
    if empty := [field.name for field in settable if given[field.name] is None and field.default is not None]:
        raise QtrainError(f"{empty[0]} has no value")
    return kind(**given)


def _repeated(named: list[tuple[str, str, str]], types: dict[str, Any]) -> dict[str, Any]:
    """A flag that takes one text or several gathers all that it is given. jsonargparse would keep the last."""
    gathered: dict[str, Any] = {}
    for name, kind in types.items():
        values = [value for flag, equals, value in named if flag.removesuffix("+") == f"--{name}" and equals]
        if not any(flag == f"--{name}" for flag, _, _ in named):  # `--name+` alone adds to the stored list
            continue
        if list[str] in typing.get_args(kind) and values not in ([], ["null"]):  # even one, which must stay text
            gathered[name] = values if len(values) > 1 else values[0]
    return gathered


def _is_text(value: object, kind: Any) -> bool:
    """For a setting that takes one text or several. jsonargparse would read it as YAML a second time."""
    values = value if isinstance(value, list) else [value]
    return list[str] in typing.get_args(kind) and all(isinstance(each, str) for each in values)


def _recorded(output_dir: str | None, known: list[str]) -> dict[str, Any]:
    try:
        folder = run_folder.choose_folder(output_dir, resume=True)
    except QtrainError:  # the trainer raises it again, once it can stop the other processes too
        return {}
    recorded = run_folder.read_settings(folder)
    with located(f"the settings in {folder}"):
        _require_known(recorded, known)
    return recorded


def _spell_out(types: dict[str, Any], flags: list[str]) -> list[str]:
    """Accept a bare `--resume` for `--resume=true`, `a,b` for the list `[a,b]`, and the files of a shell's glob."""
    pending = list(flags)
    spelt: list[str] = []
    while pending:
        flag, equals, value = pending.pop(0).partition("=")
        kind = types.get(flag[2:].removesuffix("+")) if flag.startswith("--") else None
        if kind and not equals:
            if kind in (bool, bool | None) and (not pending or pending[0].startswith("--")):
                equals, value = "=", "true"
            elif pending and not pending[0].startswith("--"):
                equals, value = "=", pending.pop(0)
        if kind in _LISTS and any(each.startswith((f"{flag}=", f"{flag}+=")) for each in spelt):
            flag = f"{flag.removesuffix('+')}+"  # a repeated flag adds to its list
        spelt.append(flag + equals + (_listed(value, kind) if equals else value))
        while flag in _TAKE_FILES and pending and not pending[0].startswith("-"):
            spelt.append(f"{flag}={pending.pop(0)}")
    return spelt


def _listed(value: Any, kind: Any) -> Any:
    """Split here, since YAML would take `*_proj` for an alias and `0` for a number."""
    if kind not in _LISTS or not isinstance(value, str):
        return value
    names = _NAME.findall(whole[1] if (whole := _IN_BRACKETS.fullmatch(value.strip())) else value)
    return json.dumps(list(filter(None, (name.strip().strip("\"'") for name in names))))


def _require_known(given: Iterable[str], known: list[str], prefix: str = "") -> None:
    appended = [f"{name}+" for name in known] if prefix else []  # as jsonargparse adds to a list
    if unknown := [name for name in given if name not in known + appended]:
        likely = difflib.get_close_matches(unknown[0].lower(), known, n=1, cutoff=0.75)
        advice = f"did you mean {prefix}{likely[0]}?" if likely else "--help lists them"
        raise QtrainError(f"{prefix}{unknown[0]} is no setting; {advice}")


def _require_home(name: str, value: object) -> None:
    try:
        Path(str(value)).expanduser()
    except RuntimeError as error:
        raise QtrainError(f"{name} is {value}, but there is no such user; your own home is ~/") from error


def _in_plain_words(error: argparse.ArgumentError, types: dict[str, Any]) -> str:
    """jsonargparse describes a bad value in terms of Python's types."""
    found = re.match(r'Parser key "(\w+)".*?(?:Got|Given) value: ([^\n]*)', str(error), re.DOTALL)
    if not found or (kind := types.get(found[1])) is None:
        return one_line(error)
    if typing.get_origin(kind) is typing.Literal:
        expected = f"one of {', '.join(map(str, typing.get_args(kind)))}"
    else:
        members = typing.get_args(kind) if isinstance(kind, UnionType) else [kind]
        expected = next((_TYPE_NAMES[member] for member in members if member in _TYPE_NAMES), "")
    return f"{found[1]} is {found[2] or 'empty'}, but must be {expected}" if expected else one_line(error)
