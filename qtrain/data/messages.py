"""Brings the turns and tools of a chat, however they were saved, into one form."""

import json
from typing import Any

from qtrain.data import limits, reasoning
from qtrain.data.columns import column_name
from qtrain.data.flags import FLAGS, asks_for_training
from qtrain.data.values import as_list, as_object, as_text, from_json, is_missing, kind_of, listed
from qtrain.errors import QtrainError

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
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_READ = {"role", "content", "tool_calls", "tool_call_id", reasoning.KEY, reasoning.OPENING, *FLAGS}


def read_messages(value: object, column: str) -> list[Message]:
    turns = as_list(value, column)
    if len(turns) > limits.TURNS:
        raise QtrainError(f"{column} has {len(turns):,} turns, more than the limit of {limits.TURNS:,}")
    messages: list[Message] = []
    for number, turn in enumerate(turns, start=1):
        message, is_bare_call = _message(turn, place := f"turn {number} of {column}")
        if is_bare_call and messages and messages[-1]["role"] == "assistant":
            message = _joined(messages.pop(), message, place)
        messages.append(message)
    return messages


def read_history(value: object, column: str) -> list[Message]:
    """Earlier rounds, each a pair of a question and its answer; or earlier turns."""
    turns = []
    for entry in as_list(value, column):
        if not isinstance(entry, list):
            turns.append(entry)
        elif len(entry) == 2:
            turns += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
        else:
            raise QtrainError(f"each round of {column} must be a question and its answer, not {len(entry)} items")
    return read_messages(turns, column)


def read_tools(value: object, column: str) -> list[dict[str, Any]]:
    tools = [as_object(tool, f"each of {column}") for tool in as_list(value, column)]
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def calls_in(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls", [])


def other_keys(message: Message) -> list[str]:
    """Those that only a chat template could read. A result's name repeats that of its call."""
    read = _READ | {"name"} if message["role"] == "tool" else _READ
    return [key for key, value in message.items() if key not in read and value not in ("", [], {})]


def _message(turn: object, place: str) -> tuple[Message, bool]:
    """The turn, and whether its role says that it is a call."""
    if isinstance(turn, str) and turn.startswith("{"):  # as `datasets` stores turns that differ in their keys
        turn = as_object(turn, place)
    if not isinstance(turn, dict):
        raise QtrainError(f"{place} must be an object with a role and content, not {kind_of(turn)}")
    if not {"content", "value", "tool_calls", "function_call"} & set(map(column_name, turn)):
        raise QtrainError(f"{place} has no content; its keys are {listed(turn)}")
    # Parquet gives every turn every key, with None for those that it lacks.
    message = {column_name(key): item for key, item in turn.items() if item is not None}
    given_role = message.pop("from", None) or message.get("role")
    if not (role := _ROLE_OF.get(spelling := column_name(given_role).replace("-", "_"))):
        raise QtrainError(f"{place} has the role {str(given_role)[:40]!r}; use system, user, assistant or tool")
    _read_flags(message, role, place)

    content = _take(message, ("content", "value"), place)
    calls = _take(message, ("tool_calls", "function_call"), place)
    if spelling in _CALLING_ROLES and not calls:
        calls, content = content, None
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    words, thoughts, more_calls = _parts(content, place)
    if calls := [call for given in (calls, *more_calls) for call in _calls(given, place)]:
        message["tool_calls"] = calls
    thought = as_text(_take(message, reasoning.KEYS, place), f"the reasoning in {place}")
    if (thought := thought if thought == thoughts else thought + thoughts).strip():
        message[reasoning.KEY] = thought
    message |= {"role": role, "content": words}
    return reasoning.set_apart(message) if role == "assistant" else message, spelling in _CALLING_ROLES


def _read_flags(message: Message, role: str, place: str) -> None:
    """Leaves an assistant's turn that is not to be trained with a weight of 0."""
    if role != "assistant":
        message.pop("weight", None)  # it weighs a loss, and these turns have none
    wish = asks_for_training(message, place)
    if wish and role != "assistant":
        raise QtrainError(f"{place} is marked to be trained, but only the assistant's turns are; remove the mark")
    if wish is not None:
        message["weight"] = int(wish)


def _take(holder: dict[str, Any], keys: tuple[str, ...], place: str) -> Any:
    """Removes `keys`, which are names for one thing, and returns that thing."""
    values = {key: holder.pop(key) for key in keys if key in holder}
    filled = {key: value for key, value in values.items() if not is_missing(value) and value not in ([], {})}
    first = next(iter((filled or values).values()), None)
    if any(value != first for value in filled.values()):
        raise QtrainError(f"{place} has {' and '.join(filled)}, which differ; keep one")
    return first


def _joined(turn: Message, call: Message, place: str) -> Message:
    """A call that follows the assistant's words, or another call, is part of that turn."""
    if turn.get("weight", 1) != call.get("weight", 1):
        raise QtrainError(f"{place} is a call that belongs to the turn before it, so both must be trained or neither")
    joined = call | turn | {"content": turn["content"] + call["content"]}
    if reasoning.KEY in turn and call.get(reasoning.KEY, turn[reasoning.KEY]) != turn[reasoning.KEY]:
        joined[reasoning.KEY] += "\n" + call[reasoning.KEY]
    return joined | {"tool_calls": calls} if (calls := calls_in(turn) + calls_in(call)) else joined


def _calls(value: object, place: str) -> list[dict[str, Any]]:
    place = f"the tool call in {place}"
    calls = from_json(value, place, "an object") or []
    return [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]


def _call(value: object, place: str) -> dict[str, Any]:
    call = {key: item for key, item in as_object(value, place).items() if item is not None}
    function = dict(as_object(call.get("function", call), place))
    if not (name := as_text(function.pop("name", None), f"the name of {place}")):
        raise QtrainError(f"{place} has no name")
    arguments = as_object(_take(function, _ARGUMENTS, place) or {}, f"the arguments of {place}")
    rest = [key for key, item in function.items() if key not in ("type", "id", "index") and not is_missing(item)]
    if rest and not arguments:
        raise QtrainError(f"{place} has {listed(rest)} beside its name; put its arguments under arguments")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _are_parts(value: dict[str, Any] | list[Any]) -> bool:
    """A tool may also return a list of objects."""
    parts = [part for part in value if isinstance(part, dict) and "type" in part] if isinstance(value, list) else []
    return any("text" in part or (part["type"] == "text" and part.keys() == {"type", "value"}) for part in parts)


def _parts(value: object, place: str) -> tuple[str, str, list[Any]]:
    """The words, the reasoning and the calls that a turn's content holds."""
    if not isinstance(value, list):
        return as_text(value, place), "", []
    words, thoughts, calls = [], [], []
    for given in value:
        part = dict(given) if isinstance(given, dict) else {"text": given} if isinstance(given, str) else {}
        kind, keys = part.get("type"), ("text", "value", *reasoning.KEYS)
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call") or part.keys().isdisjoint(keys):
            raise QtrainError(f"{place} has a part that is not text; qtrain trains on text only")
        if asks_for_training({str(key): item for key, item in part.items()}, f"a part of {place}") is False:
            raise QtrainError(f"a part of {place} is marked not to be trained, but a turn is trained whole or not")
        held = _take(part, keys, f"a part of {place}")
        if kind == "tool_call":
            calls.append(held)
        elif kind in _REASONING_PARTS:
            thoughts.append("".join(_parts(held, place)[:2]))  # Mistral's files nest text parts in it
        else:
            words.append(as_text(held, place))
    return "".join(words), "".join(thoughts), calls
