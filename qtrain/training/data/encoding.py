"""Turns a row into tokens, and marks those that are trained.

Text is tokenised whole, as it is at inference, and the marks come from character offsets.
"""

import dataclasses
import re
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from qtrain.errors import QtrainError
from qtrain.training.data.chat import ChatTemplate, Span
from qtrain.training.data.rows import Chat, Completion, Document

# A Unicode noncharacter. While a template renders, it sits inside each special token that a user's text spells out.
_LITERAL = "\ufdd0"


class Example(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    @property
    def targets(self) -> int:
        """Nothing predicts the first token."""
        return int(self.trained[1:].sum())


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_date: str | None = None) -> None:
        if tokenizer.eos_token is None:
            raise QtrainError("the model's tokenizer has no end token (eos_token), so a model could not learn to stop")
        if not tokenizer.is_fast:
            raise QtrainError("the model's tokenizer gives no character offsets; it needs a tokenizer.json")
        self.tokenizer = tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        spellings = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)))
        today = date.fromisoformat(template_date) if template_date else date.today()
        self._template = ChatTemplate(tokenizer, self._special, today)
        # The start token, for tokenizers that add one. Some also add an end token, which is left out here.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._start_ids = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]

    def encode(self, row: Document | Completion | Chat) -> Example:
        if isinstance(row, Document):
            return self._encode_completion("", row.text)
        if isinstance(row, Completion):
            return self._encode_completion(row.prompt, row.completion)

        chat = dataclasses.replace(
            row, messages=self._mark_literals(row.messages), tools=self._mark_literals(row.tools)
        )
        if self.tokenizer.chat_template:
            return self._tokenize(*self._template.render_with_spans(chat), add_start=False)
        if chat.needs_template:
            raise QtrainError("this row is a chat, but the model has no chat template; pass --chat_template")
        *asked, answer = (message["content"] for message in chat.messages)
        return self._encode_completion("\n\n".join(asked) + "\n", answer)

    def encode_question(self, question: str) -> list[int]:
        """The tokens that come before the answer in a question and answer row."""
        question = self._mark_literals(question)
        if not self.tokenizer.chat_template:
            return self._tokenize(question + "\n", [], add_start=True).ids.tolist()
        text = self._template.render([{"role": "user", "content": question}], ask=True)
        return self._tokenize(text, [], add_start=False).ids.tolist()

    def encode_prompt(self, prompt: str) -> list[int]:
        """The tokens that come before the completion in a prompt and completion row."""
        return self._tokenize(prompt, [], add_start=True).ids.tolist()

    def _encode_completion(self, prompt: str, completion: str) -> Example:
        end = self.tokenizer.eos_token
        text = prompt + (completion.rstrip() if completion.rstrip().endswith(end) else completion + end)
        return self._tokenize(text, [(len(prompt), len(text))], add_start=True)

    def _mark_literals(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + _LITERAL + match[0][1:], value)
        if isinstance(value, list):
            return [self._mark_literals(item) for item in value]
        if isinstance(value, dict):
            return {key: self._mark_literals(item) for key, item in value.items()}
        return value

    def _tokenize(self, marked: str, spans: list[Span], add_start: bool) -> Example:
        marks = np.array([match.start() for match in re.finditer(_LITERAL, marked)], dtype=np.int64)
        text = marked.replace(_LITERAL, "")
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, (first, last) = tokens["input_ids"], np.array(tokens["offset_mapping"]).reshape(-1, 2).T

        trained = np.zeros(len(ids), dtype=bool)
        for span in spans:
            start, end = span - np.searchsorted(marks, span)
            trained |= (last > start) & ((last <= end) | (first < end))

        flags = trained.tolist()
        # Spell each marked token out in ordinary ones, so that a user's text cannot open or close a turn.
        for index in np.unique(np.searchsorted(last, marks - np.arange(len(marks))))[::-1]:
            spelling = text[first[index] : last[index]]
            if self._special.search(spelling):
                pieces = self.tokenizer(spelling, add_special_tokens=False, split_special_tokens=True)["input_ids"]
                ids[index : index + 1], flags[index : index + 1] = pieces, [flags[index]] * len(pieces)

        if add_start and ids[: len(self._start_ids)] != self._start_ids:
            ids, flags = self._start_ids + ids, [False] * len(self._start_ids) + flags
        return Example(np.array(ids, dtype=np.int32), np.array(flags, dtype=bool))
