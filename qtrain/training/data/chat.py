"""A model's chat template, and what trying it on small conversations shows of its ways."""

import dataclasses
import functools
import json
import logging
import re
from datetime import date
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from qtrain.checkpoints.messages import FROM_BAD_VALUES
from qtrain.errors import QtrainError, one_line
from qtrain.training.data.messages import Message, calls_in
from qtrain.training.data.rows import Chat

logger = logging.getLogger(__name__)

_CALL_FOR_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)  # templates print these, but so may an answer
_QUESTION: Message = {"role": "user", "content": "?"}
_PROBES = ("user assistant user assistant", "system user assistant", "user assistant tool assistant")


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, today: date) -> None:
        self._tokenizer, self._today = tokenizer, today
        self._has_checked_tools = False

    def render(self, messages: list[Message], tools: list[Any] | None = None, ask: bool = False) -> str:
        """With `ask`, the text ends where the assistant would begin."""
        try:
            # With the date written in, the same data gives the same tokens on a later day.
            source = self._tokenizer.get_chat_template(tools=tools)
            source = _CALL_FOR_THE_DATE.sub(lambda call: json.dumps(self._today.strftime(call["format"])), source)
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=ask
            )
        except (jinja2.TemplateError, *FROM_BAD_VALUES) as error:
            raise QtrainError(f"the chat template refuses this conversation: {one_line(error)}") from error

    def adapt(self, chat: Chat) -> Chat:
        """With its tool calls in the form that this template takes."""
        if chat.tools and not self._has_checked_tools:
            self._has_checked_tools = True
            if "tools" not in self._tokenizer.get_chat_template(tools=chat.tools):
                logger.warning("The chat template does not print a row's tools, so the model will not see them.")
        if any(map(calls_in, chat.messages)) and self._takes_arguments_as_text:
            return dataclasses.replace(chat, messages=list(map(_with_arguments_as_text, chat.messages)))
        return chat

    def turn_markers(self, added_tokens: list[str]) -> set[str]:
        """Those that it prints between turns. Not every tokenizer flags them as special: DeepSeek's does not."""
        printed = "".join(self._try([_QUESTION | {"role": role} for role in roles.split()]) for roles in _PROBES)
        looks_like_markup = (token for token in added_tokens if len(token.strip()) > 1 and not token.isalnum())
        return {token for token in looks_like_markup if token in printed and not _REASONING_TAG.search(token)}

    @functools.cached_property
    def turn_ending(self) -> str:
        """What the template prints after an answer."""
        text = self.render([_QUESTION, {"role": "assistant", "content": "\ufdd0"}])
        return text.partition("\ufdd0")[2].rstrip()

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Most templates want a call's arguments as an object, but some print them bare or add them to a string."""
        arguments = {"key": "value"}
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
        turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        as_object, as_text = (self._try([_QUESTION, form]) for form in (turn, _with_arguments_as_text(turn)))
        return str(arguments) in as_object if as_object else bool(as_text)

    def _try(self, messages: list[Message]) -> str:
        """Nothing, for a kind of conversation that the template refuses."""
        try:
            return self.render(messages)
        except QtrainError:
            return ""


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in calls_in(message):
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message
