"""Understands a row by its columns: a document, a raw completion, a question with its answer, or a chat."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from qtrain.errors import QtrainError
from qtrain.training.data import limits
from qtrain.training.data.columns import DETAILS, SYSTEM, TOOLS, USUAL_COLUMNS, Columns, Layout
from qtrain.training.data.messages import Message, read_messages, read_tools
from qtrain.training.data.values import as_text, is_missing, kind_of, listed

_QUESTIONS = {"question", "instruction", "prompt", "input"}


class Row(NamedTuple):
    place: str
    fields: Any  # as the file has them, or the `Document` that the whole file is


@dataclass(frozen=True)
class Document:
    """All of it is trained. It comes in pieces, since it may be larger than memory."""

    pieces: Iterable[str]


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


def understand(row: object, columns: Columns = USUAL_COLUMNS) -> Document | Completion | Chat | None:
    """None for a row with nothing to learn, such as an empty answer."""
    if isinstance(row, Document):
        return row
    if not isinstance(row, dict):
        raise QtrainError(f"a row must be an object with named fields, not {kind_of(row)}")
    limits.require_within_limits(row)
    if not row:
        return None
    if (layout := _layout(row, columns)) is None:
        raise QtrainError(f"the row has the columns {listed(row)}. {columns.advice}")
    fields = _fields(row, layout, columns)

    if layout[0] in ("messages", "conversations"):
        return _chat(read_messages(fields.get(layout[0]), layout[0]), 0, fields)
    if layout == ("prompt", "completion") and isinstance(fields.get("prompt"), list):
        prompt = read_messages(fields["prompt"], "prompt")
        return _chat(prompt + read_messages(fields.get("completion"), "completion"), len(prompt), fields)

    *asked, answer = (as_text(fields.get(name), name) for name in layout)
    if not answer.strip():
        return None
    if layout == ("text",):
        return Document((answer,))
    if layout == ("prompt", "completion"):
        return Completion(asked[0], answer)
    asked += [as_text(fields.get(name), name) for name in DETAILS if name not in layout]
    question = "\n\n".join(part for part in asked if part.strip())
    if not question:
        return None
    messages = _with_system([{"role": "user", "content": question}, {"role": "assistant", "content": answer}], fields)
    return Chat(messages, [len(messages) - 1], needs_template=False)


def unused_columns(row: dict[Any, Any], columns: Columns) -> list[str]:
    """Those that hold something."""
    used = {"", *_used(row, _layout(row, columns) or (), columns)}
    return [str(name) for name, value in row.items() if columns.meaning(name) not in used and not is_missing(value)]


def _layout(row: dict[Any, Any], columns: Columns) -> Layout | None:
    """A table of mixed rows gives each one every column, so filled ones decide. But a row that has lost its answer is
    not thereby a document."""
    filled = [name for name, value in row.items() if not is_missing(value)]
    layout = columns.layout_of(filled)
    lost_answer = layout == ("text",) and _QUESTIONS & set(map(columns.meaning, filled))
    return columns.layout_of(row) if layout is None or lost_answer else layout


def _used(row: dict[Any, Any], layout: Layout, columns: Columns) -> Layout:
    if layout == ("prompt", "completion"):
        is_chat = any(isinstance(value, list) and columns.meaning(name) == "prompt" for name, value in row.items())
        return layout + SYSTEM + TOOLS if is_chat else layout
    return layout if layout == ("text",) else layout + SYSTEM + (TOOLS if len(layout) == 1 else DETAILS)


def _fields(row: dict[Any, Any], layout: Layout, columns: Columns) -> dict[str, Any]:
    used, fields = _used(row, layout, columns), dict[str, Any]()
    for name, value in row.items():
        meaning = columns.meaning(name)
        if meaning in used and not is_missing(value) and fields.setdefault(meaning, value) != value:
            raise QtrainError(f"two columns are named {meaning}")
    return fields


def _chat(messages: list[Message], first_trained: int, fields: dict[str, Any]) -> Chat | None:
    whole = _with_system(messages, fields)
    first_trained += len(whole) - len(messages)
    turns = [turn for turn, message in enumerate(whole) if turn >= first_trained and _is_trained(message)]
    tools = next(filter(None, (read_tools(fields.get(name), name) for name in TOOLS)), None)
    return Chat(whole, turns, tools) if turns else None


def _is_trained(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") not in (0, "0")


def _with_system(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    system = next(filter(None, (as_text(fields.get(name), name) for name in SYSTEM)), "")
    if not system.strip() or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]
