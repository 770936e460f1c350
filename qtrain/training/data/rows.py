"""Understands a row by its columns: a document, a raw completion, a question with its answer, or a chat."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from qtrain.errors import QtrainError

Message = dict[str, Any]

# In order of preference: Alpaca's files, for one, also carry the rendered row as `text`.
_LAYOUTS = [
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("prompt", "output"),
    ("input", "output"),
    ("text",),
]
_DETAILS = ("input", "context")  # these follow a question
_SYSTEM = ("system", "system_prompt")
EXPECTED_COLUMNS = (
    "Name the columns text; or prompt and completion; or question and answer; or instruction, input and output; "
    "or messages"
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool")
}


@dataclass(frozen=True)
class Document:
    """All of it is trained."""

    text: str


@dataclass(frozen=True)
class Completion:
    """Two strings that are joined as they are. The second is trained."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained_turns: list[int]
    tools: list[Any] | None = None
    needs_template: bool = True  # a lone question and answer can do without


def column_name(name: object) -> str:
    return str(name).strip().strip('"').casefold()


def layout_of(columns: Iterable[object]) -> tuple[str, ...] | None:
    names = {column_name(name) for name in columns}
    return next((layout for layout in _LAYOUTS if names.issuperset(layout)), None)


def unused_columns(row: dict[Any, Any]) -> list[str]:
    layout = _row_layout(row) or ()
    has_messages = any(isinstance(value, list) for value in row.values())
    is_raw_text = layout == ("text",) or (layout == ("prompt", "completion") and not has_messages)
    used = set(layout)
    if not is_raw_text:
        used |= {*_SYSTEM, *(("tools",) if len(layout) == 1 else _DETAILS)}
    return [name for name in row if column_name(name) and column_name(name) not in used]


def _row_layout(row: dict[Any, Any]) -> tuple[str, ...] | None:
    """A table of mixed rows gives each one every column, so filled ones decide. But a row that has lost its answer is
    not thereby a document."""
    filled = layout_of(name for name, value in row.items() if value not in (None, ""))
    has_question = any(column_name(name) in ("question", "instruction", "prompt") and row[name] for name in row)
    return layout_of(row) if filled is None or (filled == ("text",) and has_question) else filled


def understand(row: object) -> Document | Completion | Chat | None:
    """None for a row with nothing to learn, such as an empty answer."""
    if not isinstance(row, dict):
        raise QtrainError(f"a row must be an object with named fields, not {_kind(row)}")
    if (layout := _row_layout(row)) is None:
        raise QtrainError(f"the row has the columns {', '.join(map(str, row)) or '(none)'}. {EXPECTED_COLUMNS}")
    fields = {column_name(name): value for name, value in row.items()}

    if layout[0] in ("messages", "conversations"):
        return _chat(_messages(fields[layout[0]], layout[0]), 0, fields)
    if layout == ("prompt", "completion") and isinstance(fields["prompt"], list):
        prompt = _messages(fields["prompt"], "prompt")
        return _chat(prompt + _messages(fields["completion"], "completion"), len(prompt), fields)

    *asked, answer = (_text(fields[name], name) for name in layout)
    if not answer.strip():
        return None
    if layout == ("text",):
        return Document(answer)
    if layout == ("prompt", "completion"):
        return Completion(asked[0], answer)
    asked += [_text(fields.get(name), name) for name in _DETAILS if name not in layout]
    question = "\n\n".join(part for part in asked if part.strip())
    if not question:
        return None
    messages = _with_system([{"role": "user", "content": question}, {"role": "assistant", "content": answer}], fields)
    return Chat(messages, [len(messages) - 1], needs_template=False)


def _chat(messages: list[Message], first_trained: int, fields: dict[str, Any]) -> Chat | None:
    whole = _with_system(messages, fields)
    first_trained += len(whole) - len(messages)
    turns = [turn for turn, message in enumerate(whole) if turn >= first_trained and _is_trained(message)]
    return Chat(whole, turns, _json_list(fields.get("tools"), "tools") or None) if turns else None


def _is_trained(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def _with_system(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    system = next(filter(None, (_text(fields.get(name), name) for name in _SYSTEM)), "")
    if not system.strip() or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _messages(value: object, column: str) -> list[Message]:
    messages = []
    for number, turn in enumerate(_json_list(value, column), start=1):
        place = f"turn {number} of {column}"
        if not isinstance(turn, dict):
            raise QtrainError(f"{place} must be an object with a role and content, not {_kind(turn)}")
        # Parquet gives every turn every key, with None for those that it lacks.
        message = {column_name(key): item for key, item in turn.items() if item is not None}
        if not {"content", "value", "tool_calls"} & {column_name(key) for key in turn}:
            raise QtrainError(f"{place} has no content; its keys are {', '.join(turn)}")
        role = message.pop("from", None) or message.get("role")
        if column_name(role) not in _ROLES:
            raise QtrainError(f"{place} has the role {role!r}; use system, user, assistant or tool")
        content = _content(message.pop("value", message.get("content")), place)
        messages.append(message | {"role": _ROLES[column_name(role)], "content": content})
    return messages


def _content(value: object, place: str) -> str:
    if not isinstance(value, list):
        return _text(value, place)
    if not all(isinstance(part, dict) and part.get("type", "text") == "text" and "text" in part for part in value):
        raise QtrainError(f"{place} has a part that is not text; qtrain trains on text only")
    return "".join(_text(part["text"], place) for part in value)


def _json_list(value: object, column: str) -> list[Any]:
    """A table can hold a list only as JSON text."""
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except ValueError as error:
            raise QtrainError(f"{column} must be a list, or a list written as JSON: {error}") from error
    if value and not isinstance(value, list):
        raise QtrainError(f"{column} must be a list, not {_kind(value)}")
    return value if isinstance(value, list) else []


def _text(value: object, column: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise QtrainError(f"{column} must be text, not {_kind(value)}")
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for missing
    text = "" if is_missing else json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise QtrainError(f"{column} holds half of a character ({text[error.start]!a}); remove it") from error
    return text


def _kind(value: object) -> str:
    kinds = {list: "a list", dict: "an object", str: "text", bytes: "bytes", type(None): "null"}
    return kinds.get(type(value), "a number")
