"""Turns a row into tokens, and marks those that are trained.

Text is tokenised whole, as it is at inference, and the marks come from character offsets.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from qtrain.errors import QtrainError
from qtrain.training.data.chat import ChatTemplate
from qtrain.training.data.literals import Literals, any_of, spare_characters
from qtrain.training.data.long_text import Tokens, tokenize_in_stretches
from qtrain.training.data.rows import Chat, Completion, Document
from qtrain.training.data.turns import Span, TurnFinder
from qtrain.training.data.values import as_text


class Example(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    @property
    def targets(self) -> int:
        """Nothing predicts the first token."""
        return int(self.trained[1:].sum())

    def cut(self, start: int, end: int | None) -> "Example":
        return Example(self.ids[start:end], self.trained[start:end])


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_date: str | None = None) -> None:
        if tokenizer.eos_token is None:
            raise QtrainError("the model's tokenizer has no end token (eos_token), so a model could not learn to stop")
        if not tokenizer.is_fast:
            raise QtrainError("the model's tokenizer gives no character offsets; it needs a tokenizer.json")
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {*(token.content for token in added if token.special), *tokenizer.all_special_tokens}
        today = date.fromisoformat(template_date) if template_date else date.today()
        self._template = ChatTemplate(tokenizer, today)
        self._turns = TurnFinder(self._template, any_of(special), tokenizer.eos_token)
        markers = self._template.turn_markers([token.content for token in added]) if tokenizer.chat_template else set()
        self._literals = Literals(tokenizer, special | markers)
        # The start token, for tokenizers that add one. Some also add an end token, which is left out here.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._start_ids = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]

    def encode(self, row: Completion | Chat) -> Example:
        if isinstance(row, Completion):
            return self._encode_completion(row.prompt, row.completion)

        mark, placeholder = spare_characters([row.messages, row.tools])
        messages, tools = (self._literals.marked(part, mark) for part in (row.messages, row.tools))
        chat = dataclasses.replace(row, messages=messages, tools=tools)
        if self.tokenizer.chat_template:
            text, spans = self._turns.render_with_spans(chat, placeholder)
            if chat != row and json.dumps(mark).strip('"') in text:
                raise QtrainError("the row spells part of a special token in a field that the chat template escapes")
            return self._encode_text(text, spans, mark)
        if chat.needs_template:
            raise QtrainError("this row is a chat, but the model has no chat template; pass --chat_template")
        *asked, answer = (message["content"] for message in chat.messages)
        return self._encode_completion("\n\n".join(asked) + "\n", answer, mark)

    def encode_document(self, document: Document) -> Iterator[Example]:
        """As stretches that follow one another."""
        for index, ids in enumerate(tokenize_in_stretches(document.pieces, self._tokenize, self._ended)):
            stretch = Example(ids, np.ones(len(ids), dtype=bool))
            yield stretch if index else self._started(stretch)

    def encode_question(self, question: str) -> list[int]:
        """The tokens that come before the answer in a question and answer row."""
        mark, _ = spare_characters(question)
        question = self._literals.marked(question, mark)
        if not self.tokenizer.chat_template:
            return self._started(self._encode_text(question + "\n", [], mark)).ids.tolist()
        text = self._template.render([{"role": "user", "content": question}], ask=True)
        return self._encode_text(text, [], mark).ids.tolist()

    def encode_prompt(self, prompt: str) -> list[int]:
        """The tokens that come before the completion in a prompt and completion row."""
        return self._started(self._encode_text(as_text(prompt, "the prompt"), [])).ids.tolist()

    def has_special_token_inside(self, example: Example) -> bool:
        return bool(self._literals.are_guarded(example.ids[1:-1]).any())

    def _encode_completion(self, prompt: str, completion: str, mark: str | None = None) -> Example:
        text = prompt + self._ended(completion)
        return self._started(self._encode_text(text, [(len(prompt), len(text))], mark))

    def _ended(self, text: str) -> str:
        end = self.tokenizer.eos_token
        return text.rstrip() if text.rstrip().endswith(end) else text + end

    def _started(self, example: Example) -> Example:
        start = np.array(self._start_ids, dtype=np.int32)
        if np.array_equal(example.ids[: len(start)], start):
            return example
        return Example(np.append(start, example.ids), np.append(np.zeros(len(start), dtype=bool), example.trained))

    def _encode_text(self, marked: str, spans: list[Span], mark: str | None = None) -> Example:
        """Without a mark the text is raw, and every special token in it counts."""
        text = marked.replace(mark, "") if mark else marked
        marks = np.array([match.start() for match in re.finditer(mark, marked)] if mark else [], dtype=np.int64)
        tokens = self._tokenize(text)

        trained = np.zeros(len(tokens.ids), dtype=bool)
        for span in spans:
            start, end = span - np.searchsorted(marks, span)
            after = max(np.searchsorted(tokens.last, end, "right"), np.searchsorted(tokens.first, end))
            trained[np.searchsorted(tokens.last, start, "right") : after] = True

        if not mark or not (spelt := self._literals.spelt_out(text, tokens, marks - np.arange(len(marks)))):
            return Example(tokens.ids, trained)
        pieces = [spelt.get(index, [token]) for index, token in enumerate(tokens.ids.tolist())]
        ids = np.array([token for piece in pieces for token in piece], dtype=np.int32)
        return Example(ids, trained.repeat(list(map(len, pieces))))

    def _tokenize(self, text: str) -> Tokens:
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        first, last = np.array(tokens["offset_mapping"], dtype=np.int64).reshape(-1, 2).T.copy()
        return Tokens(np.array(tokens["input_ids"], dtype=np.int32), first, last)
