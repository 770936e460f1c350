"""A model's chat template, with all that a row gives it beside the turns."""

import dataclasses
import inspect
import json
import re
from datetime import date
from typing import Any, Self

import jinja2
from transformers import PreTrainedTokenizerBase

from qtrain.checkpoints.messages import FROM_BAD_VALUES
from qtrain.data.dialect import Dialect
from qtrain.data.messages import Message
from qtrain.errors import QtrainError, one_line

_CALL_FOR_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_NOT_OPTIONS = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {"documents"}


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    tokenizer: PreTrainedTokenizerBase
    source: str
    tools: list[Any] | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    dialect: Dialect = dataclasses.field(default_factory=Dialect)

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, today: date, tools: list[Any] | None = None) -> Self:
        """With the date written in, so that the same data gives the same tokens on a later day."""
        try:
            source = tokenizer.get_chat_template(tools=tools)  # some models have another one for tools
            source = _CALL_FOR_THE_DATE.sub(lambda call: json.dumps(today.strftime(call["format"])), source)
        except ValueError as error:
            raise QtrainError(f"the chat template cannot be used: {one_line(error)}") from error
        return cls(tokenizer, source, tools)

    def changed(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def takes_option(self, name: str) -> bool:
        return name not in _NOT_OPTIONS and bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    def render(self, messages: list[Message], ask: bool = False) -> str:
        """With `ask`, the text ends where the assistant would begin."""
        try:
            return self.tokenizer.apply_chat_template(
                self.dialect.spell(messages, self.tools),
                tools=self.tools,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=ask,
                **self.options,
            )
        except (jinja2.TemplateError, *FROM_BAD_VALUES) as error:
            raise QtrainError(f"the chat template refuses this conversation: {one_line(error)}") from error

    def try_render(self, messages: list[Message], ask: bool = False) -> str:
        """Nothing, for a kind of conversation that the template refuses."""
        try:
            return self.render(messages, ask)
        except QtrainError:
            return ""
