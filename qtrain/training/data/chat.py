"""Renders a conversation once, whole, and finds the assistant's turns in the result.

Most templates do not mark those turns, and rendering turn by turn gives other text: templates add a default system
prompt, move it, or drop old reasoning. So each turn is located by rendering the conversation again with a placeholder
in its stead and seeing which stretch differs.
"""

import os
import re
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from qtrain.errors import QtrainError
from qtrain.training.data.rows import Chat, Message

Span = tuple[int, int]

_PLACEHOLDER = "\ufdd1"  # a Unicode noncharacter, reserved for uses like this


def render_chat(tokenizer: PreTrainedTokenizerBase, chat: Chat, special: re.Pattern[str]) -> tuple[str, list[Span]]:
    """Return the text, and the spans to train: each turn's words and the token that ends it."""
    text = render(tokenizer, chat.messages, chat.tools)
    spans = []
    for turn in chat.trained_turns:
        start, end = _locate(tokenizer, chat, turn, text)
        if closer := re.compile(rf"\s*(?:{special.pattern})").match(text, end):
            end = closer.end()
        elif turn == len(chat.messages) - 1:  # the template has no end token, and the model must learn to stop
            text = text[:end] + tokenizer.eos_token
            end = len(text)
        spans.append((start, end))
    return text, spans


def render(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: list[Any] | None = None, ask: bool = False
) -> str:
    """With `ask`, the text ends where the assistant would begin."""
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=ask)
    except (jinja2.TemplateError, TypeError) as error:
        raise QtrainError(f"the chat template refuses this conversation: {error}") from error


def _locate(tokenizer: PreTrainedTokenizerBase, chat: Chat, turn: int, text: str) -> Span:
    stand_in = [*chat.messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}, *chat.messages[turn + 1 :]]
    before, found, after = render(tokenizer, stand_in, chat.tools).partition(_PLACEHOLDER)
    start = _shared_length(before, text)
    end = len(text) - _shared_length(after[::-1], text[start:][::-1])
    if not found or start == end:
        raise QtrainError(f"the chat template does not print turn {turn + 1}, so there is nothing to train on it")

    # Whatever follows the generation prompt, such as an opening <think>, is for the model to write.
    if turn > 0 and text.startswith(prompt := render(tokenizer, chat.messages[:turn], chat.tools, ask=True)):
        prints_generation_prompt = prompt != render(tokenizer, chat.messages[:turn], chat.tools)
        start = min(start, len(prompt)) if prints_generation_prompt else start
    return start, end


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters are what is meant)
