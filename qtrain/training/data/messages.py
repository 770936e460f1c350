"""Brings the turns and tools of a chat, however they were saved, into the one form that chat templates take."""

import json
from typing import Any

from qtrain.errors import QtrainError
from qtrain.training.data import limits
from qtrain.training.data.columns import column_name
from qtrain.training.data.values import as_list, as_object, as_text, from_json, kind_of, listed

Message = dict[str, Any]

_CALLING_ROLES = ("function_call", "tool_call")  # an assistant's turn whose content is the call
_SPELLINGS = {
    "system": (),
    "developer": (),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bard", "bing", "model", "bot", "ai", *_CALLING_ROLES),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
ROLES = tuple(_SPELLINGS)
_ROLE_OF = {spelling: role for role, others in _SPELLINGS.items() for spelling in (role, *others)}
_TEXT_PARTS = (None, "text", "input_text", "output_text")


def read_messages(value: object, column: str) -> list[Message]:
    turns = as_list(value, column)
    if len(turns) > limits.TURNS:
        raise QtrainError(f"{column} has {len(turns):,} turns, more than the limit of {limits.TURNS:,}")
    return [_message(turn, f"turn {number} of {column}") for number, turn in enumerate(turns, start=1)]


def read_tools(value: object, column: str) -> list[dict[str, Any]]:
    tools = [as_object(tool, f"each of {column}") for tool in as_list(value, column)]
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def calls_in(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls", [])


def _message(turn: object, place: str) -> Message:
    if isinstance(turn, str) and turn.startswith("{"):  # as `datasets` stores turns that differ in their keys
        turn = as_object(turn, place)
    if not isinstance(turn, dict):
        raise QtrainError(f"{place} must be an object with a role and content, not {kind_of(turn)}")
    if not {"content", "value", "tool_calls", "function_call"} & set(map(column_name, turn)):
        raise QtrainError(f"{place} has no content; its keys are {listed(turn)}")
    # Parquet gives every turn every key, with None for those that it lacks.
    message = {column_name(key): item for key, item in turn.items() if item is not None}
    role = message.pop("from", None) or message.get("role")
    if (spelling := column_name(role).replace("-", "_")) not in _ROLE_OF:
        raise QtrainError(f"{place} has the role {str(role)[:40]!r}; use system, user, assistant or tool")

    content = message.pop("value", message.get("content"))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spelling in _CALLING_ROLES and not calls:
        calls, content = content, None
    if calls := from_json(calls, f"the tool call in {place}", "an object"):
        message["tool_calls"] = [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    if _ROLE_OF[spelling] == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return message | {"role": _ROLE_OF[spelling], "content": _content(content, place)}


def _call(value: object, place: str) -> dict[str, Any]:
    place = f"the tool call in {place}"
    call = {key: item for key, item in as_object(value, place).items() if item is not None}
    function = as_object(call.get("function", call), place)
    if not (name := as_text(function.get("name"), f"the name of {place}")):
        raise QtrainError(f"{place} has no name")
    given = function.get("arguments") or function.get("parameters") or {}
    arguments = as_object(given, f"the arguments of {place}")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _are_parts(value: dict[str, Any] | list[Any]) -> bool:
    return isinstance(value, list) and any(isinstance(part, dict) and {"type", "text"} <= part.keys() for part in value)


def _content(value: object, place: str) -> str:
    if not isinstance(value, list):
        return as_text(value, place)
    parts = [{"text": part} if isinstance(part, str) else part for part in value]
    if not all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS and "text" in part for part in parts):
        raise QtrainError(f"{place} has a part that is not text; qtrain trains on text only")
    return "".join(as_text(part["text"], place) for part in parts)
