"""Understands a row by its columns: a document, a raw completion, a question with its answer, a chat, or tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qtrain.data import limits, reasoning
from qtrain.data.columns import (
    BESIDE_IDS,
    DETAILS,
    HISTORY,
    OPTIONS,
    SETTING,
    SYSTEM,
    TOOLS,
    USUAL_COLUMNS,
    Columns,
    Layout,
)
from qtrain.data.messages import Message, read_history, read_messages, read_tools
from qtrain.data.tokenized import Tokenized
from qtrain.data.values import as_object, as_text, is_missing, kind_of, listed
from qtrain.errors import QtrainError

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
    options: dict[str, Any] = field(default_factory=dict)  # for the template


def understand(row: object, columns: Columns = USUAL_COLUMNS) -> Document | Completion | Chat | Tokenized | None:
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

    if layout == ("input_ids",):
        return Tokenized.of(fields)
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
        _require_no_setting(fields, asked[0])
        return Completion(asked[0], answer)
    asked += [as_text(fields.get(name), name) for name in DETAILS if name not in layout]
    question = "\n\n".join(part for part in asked if part.strip())
    if not question:
        return None
    messages = [{"role": "user", "content": question}, reasoning.set_apart({"role": "assistant", "content": answer})]
    return _chat(messages, 0, fields, is_exchange=True)


def unused_columns(row: dict[Any, Any], columns: Columns) -> list[str]:
    """Those that hold something."""
    layout = _layout(row, columns) or ()
    filled = ((name, columns.meaning(name), value) for name, value in row.items() if not is_missing(value))
    return [str(name) for name, meaning, value in filled if meaning != "" and not _is_used(meaning, value, layout)]


def require_no_mask(row: dict[Any, Any], columns: Columns) -> None:
    """Of a row of text. `Dataset.map` leaves that beside its tokens, which may be another model's."""
    try:
        tokens = _fields(row, ("input_ids",), columns) if columns.are_usual else {}
        is_masked = "input_ids" in tokens and not Tokenized.of(tokens).trained[1:].all()
    except QtrainError:  # they are for something else, such as classifying
        return
    if is_masked:
        raise QtrainError(
            "this row has text, all of which would be trained, and input_ids, of which only some would be. Choose with "
            "--columns input_ids=input_ids or --columns text=text"
        )


def _layout(row: dict[Any, Any], columns: Columns) -> Layout | None:
    """A table of mixed rows gives each one every column, so filled ones decide. But a row that has lost its answer is
    not thereby a document."""
    filled = [name for name, value in row.items() if not is_missing(value)]
    layout = columns.layout_of(filled)
    lost_answer = layout == ("text",) and _QUESTIONS & set(map(columns.meaning, filled))
    return columns.layout_of(row) if layout is None or lost_answer else layout


def _is_used(meaning: str | None, value: object, layout: Layout) -> bool:
    if meaning == HISTORY and not (isinstance(value, list) or str(value).lstrip().startswith("[")):
        return False  # a patient's, say, and not a conversation's
    if layout == ("text",):
        return meaning in layout
    if layout == ("input_ids",):
        return meaning in layout + BESIDE_IDS
    is_exchange = len(layout) == 2 and layout != ("prompt", "completion")
    return meaning in layout + SETTING + (DETAILS if is_exchange else ())


def _fields(row: dict[Any, Any], layout: Layout, columns: Columns) -> dict[str, Any]:
    fields = dict[str, Any]()
    for name, value in row.items():
        meaning = columns.meaning(name) or ""
        if _is_used(meaning, value, layout) and not is_missing(value) and fields.setdefault(meaning, value) != value:
            raise QtrainError(f"two columns are named {meaning}")
    return fields


def _require_no_setting(fields: dict[str, Any], prompt: str) -> None:
    """Raw text has no place for one, though it may have been written in already."""
    for name in SETTING:
        if (value := fields.get(name)) and str(value).strip() not in ("[]", "{}") and str(value).strip() not in prompt:
            raise QtrainError(
                f"prompt and completion are joined as they are, which would leave out {name}; write it into the "
                "prompt, or use the chat template with --columns question=prompt,answer=completion"
            )


def _chat(
    messages: list[Message], first_trained: int, fields: dict[str, Any], is_exchange: bool = False
) -> Chat | None:
    """The history goes after the chat's instructions, and the system columns before them."""
    try:
        history = read_history(fields.get(HISTORY), HISTORY)
        listings = [read_tools(fields.get(name), name) for name in TOOLS]
    except QtrainError as error:
        raise QtrainError(f"{error}. If that column means something else, rename it") from error
    spoken = next((turn for turn, message in enumerate(messages) if message["role"] not in ("system", "developer")), 0)
    whole = _system_turns(fields, messages + history) + messages[:spoken] + history + messages[spoken:]
    if first_trained:
        first_trained += len(whole) - len(messages)
    if not (turns := [turn for turn, message in enumerate(whole) if turn >= first_trained and _is_trained(message)]):
        return None
    tools = listings[0] + [tool for tool in listings[1] if tool not in listings[0]]
    given = as_object(fields.get(OPTIONS) or {}, OPTIONS)
    options = {str(name): value for name, value in given.items() if value is not None}
    return Chat(whole, turns, tools or None, not is_exchange or bool(history or tools or options), options)


def _is_trained(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls") or reasoning.OPENING in message
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def _system_turns(fields: dict[str, Any], messages: list[Message]) -> list[Message]:
    """For the columns that the chat does not repeat."""
    said = [message["content"] for message in messages if message["role"] == "system"]
    turns = []
    for text in (as_text(fields.get(name), name) for name in SYSTEM):
        if text.strip() and not any(text.strip() in other for other in said):
            said.append(text)
            turns.append({"role": "system", "content": text})
    return turns
