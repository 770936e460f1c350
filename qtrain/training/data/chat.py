"""Renders a conversation once, whole, and finds the assistant's turns in the result.

Most templates do not mark those turns, and rendering turn by turn gives other text: templates add a default system
prompt, move it, or drop old reasoning. So each turn is located by rendering the conversation again with a placeholder
in its stead and seeing which stretch differs.
"""

import functools
import json
import os
import re
from datetime import date
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from qtrain.errors import QtrainError
from qtrain.training.data.rows import Chat, Message

Span = tuple[int, int]

_CALL_FOR_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_PLACEHOLDER: Message = {"role": "assistant", "content": "\ufdd1"}  # a Unicode noncharacter, reserved for such uses


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, special: re.Pattern[str], today: date) -> None:
        self._tokenizer, self._today = tokenizer, today
        self._special_token = re.compile(rf"\s*(?:{special.pattern})")

    def render(self, messages: list[Message], tools: list[Any] | None = None, ask: bool = False) -> str:
        """With `ask`, the text ends where the assistant would begin."""
        # With the date written in, the same data gives the same tokens on a later day.
        source = self._tokenizer.get_chat_template(tools=tools)
        source = _CALL_FOR_THE_DATE.sub(lambda call: json.dumps(self._today.strftime(call["format"])), source)
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=ask
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise QtrainError(f"the chat template refuses this conversation: {error}") from error

    def render_with_spans(self, chat: Chat) -> tuple[str, list[Span]]:
        """Return the text, and the spans to train: each turn's words and what closes it."""
        text = self.render(chat.messages, chat.tools)
        spans = []
        for turn in chat.trained_turns:
            start, end = self._locate(chat, turn, text)
            if closer := self._special_token.match(text, end):
                end = closer.end()
            else:
                end += len(self.turn_ending) * text.startswith(self.turn_ending, end)
                if turn == len(chat.messages) - 1:  # no end token closes it, and the model must learn to stop
                    text = text[:end] + self._tokenizer.eos_token
                    end = len(text)
            spans.append((start, end))
        return text, spans

    @functools.cached_property
    def turn_ending(self) -> str:
        """What the template prints after an answer."""
        text = self.render([{"role": "user", "content": "?"}, _PLACEHOLDER])
        return text.partition(_PLACEHOLDER["content"])[2].rstrip()

    def _locate(self, chat: Chat, turn: int, text: str) -> Span:
        earlier, later = chat.messages[:turn], chat.messages[turn + 1 :]
        stand_in = self.render([*earlier, _PLACEHOLDER, *later], chat.tools)
        before, found, after = stand_in.partition(_PLACEHOLDER["content"])
        start = _shared_length(before, text)
        end = len(text) - _shared_length(after[::-1], text[start:][::-1])
        if not found or start == end:
            raise QtrainError(f"the chat template does not print turn {turn + 1}, so there is nothing to train on it")

        # Whatever follows the generation prompt, such as an opening <think>, is for the model to write.
        prompt = self.render(earlier, chat.tools, ask=True) if earlier else text
        if len(prompt) < start and text.startswith(prompt) and prompt != self.render(earlier, chat.tools):
            start = len(prompt)
        return start, end


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters are what is meant)
