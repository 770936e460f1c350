"""The ways in which chat templates differ in how they must be handed the same conversation."""

import hashlib
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from qtrain.data import reasoning
from qtrain.data.messages import Message, calls_in

ID_LENGTH = 9  # what Mistral's templates insist on
_INSTRUCTING = ("system", "developer")


@dataclass(frozen=True)
class Dialect:
    """The defaults leave a conversation as it was written."""

    text_in_parts: bool = False
    developer_as_system: bool = False
    one_system_turn: bool = False
    arguments_as_text: bool = False
    tools_key: str | None = None  # where in the system turn the tools go, as JSON
    reasoning_in: Literal["key", "part", "answer"] = "key"
    takes_reasoning_out_of_answers: bool = False
    opens_reasoning_itself: bool = False

    def spell(self, messages: list[Message], tools: list[Any] | None) -> list[Message]:
        if self.one_system_turn:
            messages = _with_one_system_turn(messages)
        if self.tools_key and tools:
            if messages[0]["role"] not in _INSTRUCTING:
                messages = [{"role": "system", "content": ""}, *messages]
            listing = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False, default=str)
            messages = [messages[0] | {"role": "system", self.tools_key: listing}, *messages[1:]]
        return list(map(self._spell_turn, messages))

    def leaves_reasoning_in_answer(self, message: Message) -> bool:
        was_there = reasoning.OPENING in message
        return self.reasoning_in == "answer" or (was_there and not self.takes_reasoning_out_of_answers)

    def _spell_turn(self, message: Message) -> Message:
        if self.developer_as_system and message["role"] == "developer":
            message = message | {"role": "system"}
        if self.arguments_as_text and calls_in(message):
            message = message | {"tool_calls": list(map(_with_arguments_as_text, calls_in(message)))}
        if reasoning.KEY in message:
            message = self._with_reasoning(message)
        if self.text_in_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _with_reasoning(self, message: Message) -> Message:
        thought, words = message[reasoning.KEY], message["content"]
        if self.leaves_reasoning_in_answer(message):
            return reasoning.in_answer(message, opened=self.opens_reasoning_itself)
        if reasoning.OPENING in message:
            thought, words = thought.strip(), words.lstrip()
        if self.reasoning_in == "part":
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": words}]
            return reasoning.without(message) | {"content": parts}
        return reasoning.without(message) | dict.fromkeys(reasoning.KEYS, thought) | {"content": words}


def with_ids_that_fit(messages: list[Message], fits: Callable[[int], bool]) -> list[Message]:
    """`fits` says whether the template takes an id of some length, or with 0, none. A result belongs to the call whose
    id it gives, or else to the first that has no result yet."""
    fitted = []
    waiting: list[tuple[Any, Any]] = []  # the id that each call had, and the one that it has now
    for turn, message in enumerate(messages):
        if calls := calls_in(message):
            old = [call.get("id") for call in calls]
            new = [
                given if fits(len(str(given or ""))) else _id_for(turn, index, messages[turn - 1], calls)
                for index, given in enumerate(old)
            ]
            waiting = list(zip(old, new, strict=True))
            calls = [call | {"id": now} if now else call for call, now in zip(calls, new, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            given = message.get("tool_call_id")
            _, now = waiting.pop(next((index for index, ids in enumerate(waiting) if ids[0] == given), 0))
            if now and not fits(len(str(given or ""))):
                message = message | {"tool_call_id": now}
        fitted.append(message)
    return fitted


def _id_for(*call: object) -> str:
    """The same in every run, but not in every row, or the model would learn it by heart."""
    return hashlib.sha256(json.dumps(call, default=str).encode()).hexdigest()[:ID_LENGTH]


def _with_one_system_turn(messages: list[Message]) -> list[Message]:
    leading = list(itertools.takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    if len(leading) < 2:
        return messages
    return [leading[0] | {"content": "\n\n".join(turn["content"] for turn in leading)}, *messages[len(leading) :]]


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}
