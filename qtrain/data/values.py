"""Takes a row's values for text, or for JSON, without altering them."""

import json
import math
import textwrap
from collections.abc import Iterable
from typing import Any, Self

from qtrain.data import limits
from qtrain.errors import QtrainError

_MOST_DIGITS = 640  # the lowest that Python's limit on an integer's digits can be set


class _Number(float):
    """A JSON number that prints as it was typed: an answer of 1.50 is not 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def _integer(text: str) -> int | _Number:
    """Python refuses an integer of thousands of digits, and never prints -0."""
    return _Number(text) if len(text) > _MOST_DIGITS or text == "-0" else int(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] is not value and members[key] != value:
                raise QtrainError(f"the key {key[:40]!r} comes twice, with different values")
    return members


JSON = json.JSONDecoder(parse_float=_Number, parse_int=_integer, object_pairs_hook=_object, strict=False)


def is_missing(value: object) -> bool:
    return value is None or value == "" or (type(value) is float and math.isnan(value))  # pandas writes NaN


def as_text(value: object, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise QtrainError(f"{name} must be text, not {kind_of(value)}")
    text = "" if is_missing(value) else json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise QtrainError(f"{name} holds half of a character ({text[error.start]!a}); remove it") from error
    return text


def as_list(value: object, name: str) -> list[Any]:
    value = from_json(value, name, "a list")
    if value and not isinstance(value, list):
        raise QtrainError(f"{name} must be a list, not {kind_of(value)}")
    return value or []


def as_object(value: object, name: str) -> dict[str, Any]:
    value = from_json(value, name, "an object")
    if not isinstance(value, dict):
        raise QtrainError(f"{name} must be an object, not {kind_of(value)}")
    return value


def from_json(value: object, name: str, kind: str) -> Any:
    """A table can hold a list or an object only as JSON text."""
    if is_missing(value) or (isinstance(value, str) and value.isspace()):
        return None
    if not isinstance(value, str):
        return value
    try:
        parsed = JSON.decode(value)
    except json.JSONDecodeError as error:
        raise QtrainError(f"{name} must be {kind}, or {kind} written as JSON: {error}") from error
    except RecursionError as error:
        raise QtrainError(limits.TOO_DEEP) from error
    limits.require_within_limits(parsed)
    return parsed


def listed(names: Iterable[object]) -> str:
    """For a message of one line."""
    return textwrap.shorten(", ".join(map(str, names)), 200)


def kind_of(value: object) -> str:
    kinds = {list: "a list", dict: "an object", str: "text", bytes: "bytes", type(None): "null", bool: "true or false"}
    return kinds.get(type(value), "a number")
