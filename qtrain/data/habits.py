"""What trying a chat template on small conversations shows of its ways."""

import dataclasses
import functools
import os
import re
from typing import Any

from qtrain.data import reasoning
from qtrain.data.chat import ChatTemplate
from qtrain.data.dialect import ID_LENGTH, Dialect
from qtrain.data.messages import Message
from qtrain.data.pieces import Pieces
from qtrain.errors import QtrainError

TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "F.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "K."}}},
    },
}
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)  # templates print these, but so may an answer
_ROLE_ORDERS = ("user assistant user assistant", "system user assistant", "user assistant tool assistant")
_PART_AS_IT_STANDS = re.compile(r"""["'](text|thinking)["']: ?["']""")  # a template that does not know parts dumps them
_SPOT = "\ufdd0"
_SYSTEM, _DEVELOPER, _QUESTION, _ANSWER = (
    {"role": role, "content": "?"} for role in ("system", "developer", "user", "assistant")
)
_REASONED: list[Message] = [_QUESTION, _ANSWER | {reasoning.KEY: "Hm."}]
_REASONED_IN_ANSWER: list[Message] = [_QUESTION, _REASONED[1] | {reasoning.OPENING: ""}]
_ARGUMENTS = {"key": "value"}


def turn_markers(template: ChatTemplate, added_tokens: list[str]) -> set[str]:
    """Those that it prints between turns. Not every tokenizer flags them as special: DeepSeek's does not."""
    chats = ([_QUESTION | {"role": role} for role in roles.split()] for roles in _ROLE_ORDERS)
    printed = "".join(map(template.try_render, chats))
    looks_like_markup = (token for token in added_tokens if len(token.strip()) > 1 and not token.isalnum())
    return {token for token in looks_like_markup if token in printed and not _REASONING_TAG.search(token)}


def between_turns(template: ChatTemplate) -> str:
    """As far as a prompt and a finished exchange agree on it. They may differ in their reasoning."""
    question = _QUESTION | {"content": _SPOT}
    texts = template.try_render([question], ask=True), template.try_render([question, _ANSWER])
    return os.path.commonprefix([text.partition(_SPOT)[2] for text in texts]).strip()  # noqa: RUF071 (they are no paths)


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(reasoning.OPEN)


def closes_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(reasoning.CLOSE)


class Habits:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.has_think_tags = reasoning.OPEN in template.source or reasoning.CLOSE in template.source
        self.takes_id = functools.cache(self._takes_id)
        self._adopt_if_needed([_QUESTION, _ANSWER], {"text_in_parts": True})
        self._adopt_if_needed([_DEVELOPER, _QUESTION], {"developer_as_system": True})
        self._adopt_if_needed([_SYSTEM, _DEVELOPER, _QUESTION], {"one_system_turn": True})
        self._adopt_if_needed([_SYSTEM, _SYSTEM, _QUESTION], {"one_system_turn": True})
        if template.tools:
            self._adopt_if_needed([_QUESTION], {"tools_key": "tools"}, {"tools_key": "functions"}, with_tools=True)
        self._learn_arguments()
        self._learn_reasoning()

    @functools.cached_property
    def turn_ending(self) -> str:
        """What the template prints after an answer."""
        return self.template.render([_QUESTION, _ANSWER | {"content": _SPOT}]).partition(_SPOT)[2].rstrip()

    @functools.cached_property
    def answer_heading(self) -> str:
        """What it prints between a question and the words of its answer."""
        text = self.template.render([_QUESTION | {"content": _SPOT}, _ANSWER | {"content": _SPOT}])
        return text.partition(_SPOT)[2].partition(_SPOT)[0]

    @functools.cached_property
    def lead_in(self) -> str:
        """The end of that heading, where a prompt stops short of it and leaves it for the model to write."""
        asking = self.template.render([_QUESTION | {"content": _SPOT}], ask=True).partition(_SPOT)[2]
        return self.answer_heading[len(asking) :] if self.answer_heading.startswith(asking) else ""

    @functools.cached_property
    def invites_reasoning(self) -> bool:
        """Whether reasoning can follow its prompt."""
        prompt = self.template.try_render([_QUESTION], ask=True)
        can_follow = self.template.try_render(_REASONED).startswith(prompt) and not closes_reasoning(prompt)
        return opens_reasoning(prompt) or (can_follow and self._keeps(_REASONED, self.template.dialect))

    def _learn_arguments(self) -> None:
        """Most templates want a call's arguments as an object, but some print them bare or add them to a string."""
        as_text = self.template.changed(dialect=self._dialect(arguments_as_text=True))
        chat = _calling(ID_LENGTH)[:2]
        printed = self.template.try_render(chat)
        if str(_ARGUMENTS) in printed if printed else as_text.try_render(chat):
            self.template = as_text

    def _learn_reasoning(self) -> None:
        self._adopt_if_needed(_REASONED, {"reasoning_in": "part"})
        if self._keeps(_REASONED, self.template.dialect):
            self._adopt_if_needed(_REASONED_IN_ANSWER, {"takes_reasoning_out_of_answers": True})
        elif self.has_think_tags:
            self.template = self.template.changed(dialect=self._dialect(reasoning_in="answer"))
            self._adopt_if_needed(_REASONED, {"opens_reasoning_itself": True})

    def _takes_id(self, length: int) -> bool:
        """Also true if the template refuses a call whatever its id."""
        for turns in (3, 2):  # with its result, if the template takes results
            if self.template.try_render(_calling(ID_LENGTH)[:turns]):
                return bool(self.template.try_render(_calling(length)[:turns]))
        return True

    def _dialect(self, **changes: Any) -> Dialect:
        return dataclasses.replace(self.template.dialect, **changes)

    def _adopt_if_needed(self, chat: list[Message], *changes: dict[str, Any], with_tools: bool = False) -> None:
        """Takes the first of `changes` to the dialect under which nothing of `chat` is lost, if something is now."""
        for change in ({}, *changes):
            if self._keeps(chat, dialect := self._dialect(**change), with_tools):
                self.template = self.template.changed(dialect=dialect)
                return

    def _keeps(self, chat: list[Message], dialect: Dialect, with_tools: bool = False) -> bool:
        template = self.template.changed(dialect=dialect)
        text = template.try_render(chat)
        if not text or _PART_AS_IT_STANDS.search(text):
            return False
        pieces = Pieces(template, chat)
        try:
            shown = pieces.shown()
        except QtrainError:
            return False
        return all(piece in shown for piece in pieces if with_tools or piece.turn >= 0)


def _calling(id_length: int) -> list[Message]:
    call: dict[str, Any] = {"type": "function", "function": {"name": "f", "arguments": _ARGUMENTS}}
    result = {"role": "tool", "content": "?"}
    if id_length:
        call["id"] = result["tool_call_id"] = "1" * id_length
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
