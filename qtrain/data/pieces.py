"""Shows which pieces of a chat a template prints, and where.

A search for a piece's text would find "yes" anywhere, and miss a result that was printed as JSON. So the chat is
rendered once more with a numbered tag at either end of every piece.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from qtrain.data import reasoning
from qtrain.data.chat import ChatTemplate
from qtrain.data.messages import Message, calls_in

_TAG = "x7qzk"  # letters and digits, which no template escapes
_TAGS = re.compile(rf"{_TAG}(\d{{1,9}})([az])", re.IGNORECASE)
_SECOND_BLOCK = re.compile(r"</?think>\s*<think>\s*$")
_WORD = re.compile(r"\w+")
_WORDS_OF = {
    "system": "the system prompt",
    "developer": "the developer's instructions",
    "user": "the user's words",
    "assistant": "the assistant's words",
    "tool": "the tool's result",
}


class Piece(NamedTuple):
    number: int
    turn: int  # -1 for the tools, which come before every turn
    name: str
    is_reasoning: bool


Shown = dict[Piece, int]  # each piece that was printed, and where it first began


def name_of_turn(messages: list[Message], turn: int) -> str:
    if calls_in(messages[turn]):
        return f"the tool call in turn {turn + 1}"
    return f"turn {turn + 1}, {_WORDS_OF[messages[turn]['role']]}"


class Pieces:
    """Those of one chat, in the order of its turns."""

    def __init__(self, template: ChatTemplate, messages: list[Message]) -> None:
        self._texts: dict[Piece, str] = {}
        self._template = template.changed(tools=template.tools and list(map(self._tagged_tool, template.tools)))
        self._messages = [self._tagged_turn(message, turn) for turn, message in enumerate(messages)]

    def __iter__(self) -> Iterator[Piece]:
        return iter(self._texts)

    def shown(self, turns: int | None = None, ask: bool = False) -> Shown:
        """Those that the template prints whole when it is given the first `turns` turns."""
        text = self._template.render(self._messages[:turns], ask)
        pieces, opened, shown = dict(enumerate(self)), dict[Piece, int](), Shown()
        for tag in _TAGS.finditer(text):
            if (piece := pieces.get(int(tag[1]))) is None or piece in shown:
                continue
            if tag[2] in "aA":
                if not piece.is_reasoning or self._is_in_its_block(text[max(tag.start() - 64, 0) : tag.start()]):
                    opened[piece] = tag.end()
            elif piece in opened and self._is_whole(self._texts[piece], text[opened[piece] : tag.start()]):
                shown[piece] = opened[piece]
        return shown

    def _is_in_its_block(self, before: str) -> bool:
        """Reasoning belongs in the block that the template opens, and not in a second one."""
        if self._template.dialect.opens_reasoning_itself and before.rstrip().endswith(reasoning.CLOSE):
            return False
        return not _SECOND_BLOCK.search(before)

    def _is_whole(self, written: str, printed: str) -> bool:
        """A template may escape a text, change its spacing, or take out a word that it obeys, as /no_think is."""
        if len(printed) >= len(written):
            return True
        kept = {word[0] for word in _WORD.finditer(f"{printed} {self._template.source}")}
        return all(word[0] in kept for word in _WORD.finditer(written))

    def _tagged(self, text: str, turn: int, name: str, is_reasoning: bool = False) -> str:
        if not (words := text.strip()):
            return text
        number, start = len(self._texts), len(text) - len(text.lstrip())
        self._texts[Piece(number, turn, name, is_reasoning)] = words
        return f"{text[:start]}{_TAG}{number}a{words}{_TAG}{number}z{text[start + len(words) :]}"

    def _tagged_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        name = f"the tool {str(function.get('name'))[:40]!r}"
        names = {"name": name, "description": f"the description of {name}"}
        texts = {key: function[key] for key in names if isinstance(function.get(key), str)}
        tagged = function | {key: self._tagged(text, -1, names[key]) for key, text in texts.items()}
        return tagged if function is tool else tool | {"function": tagged}

    def _tagged_turn(self, message: Message, turn: int) -> Message:
        tagged = dict(message)
        if reasoning.KEY in message:
            tagged[reasoning.KEY] = self._tagged(
                message[reasoning.KEY], turn, f"the reasoning in turn {turn + 1}", True
            )
        tagged["content"] = self._tagged(message["content"], turn, f"turn {turn + 1}, {_WORDS_OF[message['role']]}")
        if calls := calls_in(message):
            tagged["tool_calls"] = [self._tagged_call(call, turn) for call in calls]
        return tagged

    def _tagged_call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        function = call["function"]
        name = f"the tool call in turn {turn + 1}, to {function['name'][:40]!r}"
        called, arguments = self._tagged(function["name"], turn, name), dict(function["arguments"])
        for key, value in function["arguments"].items():
            if value is not None:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
                arguments[key] = self._tagged(text, turn, f"the argument {str(key)[:40]!r} of {name}")
        return call | {"function": {"name": called, "arguments": arguments}}


def turns_shown_in_context(pieces: Pieces, messages: list[Message], shown: Shown) -> set[int]:
    """The turns that are printed whole, and after all that they answer. That takes in the reasoning since the user last
    spoke, but none from before, which templates drop on purpose."""
    places: dict[int, list[tuple[Piece, float]]] = {turn: [] for turn in range(-1, len(messages))}
    for piece in pieces:
        places[piece.turn].append((piece, shown.get(piece, math.inf)))
    turns, context, thoughts = set(), -1.0, -1.0  # where the latest piece of each kind begins
    for turn, own in places.items():
        starts = [start for _, start in own]
        if starts and max(context, thoughts) < min(starts) and max(starts) < math.inf:
            turns.add(turn)
        if turn >= 0 and messages[turn]["role"] == "user":
            thoughts = -1.0
        context = max([context, *(start for piece, start in own if not piece.is_reasoning)])
        thoughts = max([thoughts, *(start for piece, start in own if piece.is_reasoning)])
    return turns
