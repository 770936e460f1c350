"""Turns a row into tokens, and marks those that are trained.

A text gets the tokens that it would get whole, as at inference, and the marks come from character offsets.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from datetime import date
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from qtrain.data import reasoning
from qtrain.data.chat import ChatTemplate
from qtrain.data.habits import between_turns, turn_markers
from qtrain.data.literals import Literals, any_of, spare_characters
from qtrain.data.long_text import Tokens, tokenize_in_stretches
from qtrain.data.rows import Chat, Completion, Document
from qtrain.data.tokenized import Tokenized
from qtrain.data.transcripts import Transcriber
from qtrain.data.turns import Span
from qtrain.data.values import as_text
from qtrain.errors import QtrainError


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
        self.tokenizer, self._size = tokenizer, len(tokenizer)
        added = tokenizer.added_tokens_decoder.values()
        special = {*(token.content for token in added if token.special), *tokenizer.all_special_tokens}
        today = date.fromisoformat(template_date) if template_date else date.today()
        self._transcriber = Transcriber(tokenizer, today, any_of(special))
        self._template = ChatTemplate.of(tokenizer, today) if tokenizer.chat_template else None
        markers = turn_markers(self._template, [token.content for token in added]) if self._template else set()
        self._literals = Literals(tokenizer, special | markers)
        # The start token, for tokenizers that add one. Some also add an end token, which is left out here.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._start_ids = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]

    def encode(self, row: Completion | Chat) -> Example:
        """The example that holds the row's last answer."""
        *_, example = self.encode_all(row, note=lambda _: None)
        return example

    def encode_all(self, row: Completion | Chat | Tokenized, note: Callable[[str], None]) -> Iterator[Example]:
        """One example, unless the template cannot show all of a chat's answers in one text. `note` is told what the
        user should hear of the row."""
        if isinstance(row, Tokenized):
            if (largest := row.ids.max(initial=0)) >= self._size:
                raise QtrainError(f"input_ids holds {largest}, but this model's tokenizer has only {self._size} tokens")
            yield Example(row.ids, row.trained)
            return
        if isinstance(row, Completion):
            yield self._encode_completion(row.prompt, row.completion)
            return

        mark, placeholder = spare_characters([row.messages, row.tools, row.options])
        messages, tools = (self._literals.marked(part, mark) for part in (row.messages, row.tools))
        options = {name: self._literals.marked(value, mark) for name, value in row.options.items()}
        chat = dataclasses.replace(row, messages=messages, tools=tools, options=options)
        if self.tokenizer.chat_template:
            for text, spans in self._transcriber.transcribe(chat, placeholder, note):
                if chat != row and json.dumps(mark).strip('"') in text:
                    raise QtrainError(
                        "the row spells part of a special token in a field that the chat template escapes"
                    )
                yield self._encode_text(text, [span for own in spans.values() for span in own], mark)
        elif chat.needs_template:
            raise QtrainError("this row is a chat, but the model has no chat template; pass --chat_template")
        else:
            whole = self._literals.marked([reasoning.in_answer(message)["content"] for message in row.messages], mark)
            yield self._encode_completion("\n\n".join(whole[:-1]) + "\n", whole[-1], mark)

    def encode_document(self, document: Document) -> Iterator[Example]:
        """As stretches that follow one another."""
        for index, tokens in enumerate(tokenize_in_stretches(document.pieces, self._tokenize, self._ended)):
            stretch = Example(tokens.ids, np.ones(len(tokens.ids), dtype=bool))
            yield stretch if index else self._started(stretch)

    def encode_question(self, question: str) -> list[int]:
        """The tokens that come before the answer in a question and answer row."""
        exchange = [{"role": "user", "content": question}, {"role": "assistant", "content": "A"}]
        example = self.encode(Chat(exchange, [1], needs_template=False))
        return example.ids[: example.trained.argmax()].tolist()

    def encode_prompt(self, prompt: str) -> list[int]:
        """The tokens that come before the completion in a prompt and completion row."""
        return self._started(self._encode_text(as_text(prompt, "the prompt"), [])).ids.tolist()

    def answer_opening(self) -> str:
        """What the template, if there is one, puts between any question and its answer."""
        return between_turns(self._template) if self._template else ""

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
        bounds = np.array(spans, dtype=np.int64).reshape(-1, 2)
        bounds -= np.searchsorted(marks, bounds)
        marks -= np.arange(len(marks))

        stretches = [Example(np.zeros(0, dtype=np.int32), np.zeros(0, dtype=bool))]
        for tokens in tokenize_in_stretches([text], self._tokenize):
            stretch = Example(tokens.ids, _overlapping(tokens, bounds))
            if mark and len(tokens.ids):
                stretch = _respelt(stretch, self._literals.spelt_out(text, tokens, marks))
            stretches.append(stretch)
        return Example(*map(np.concatenate, zip(*stretches, strict=True)))

    def _tokenize(self, text: str) -> Tokens:
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        first, last = np.array(tokens["offset_mapping"], dtype=np.int64).reshape(-1, 2).T.copy()
        return Tokens(np.array(tokens["input_ids"], dtype=np.int32), first, last)


def _overlapping(tokens: Tokens, spans: NDArray[np.int64]) -> NDArray[np.bool_]:
    starts, ends = spans.T
    firsts = np.searchsorted(tokens.last, starts, "right")
    afters = np.maximum(np.searchsorted(tokens.last, ends, "right"), np.searchsorted(tokens.first, ends))
    inside = np.zeros(len(tokens.ids), dtype=bool)
    for first, after in zip(firsts, afters, strict=True):
        inside[first:after] = True
    return inside


def _respelt(example: Example, spellings: dict[int, list[int]]) -> Example:
    """With the token at each index replaced by several."""
    if not spellings:
        return example
    pieces = [spellings.get(index, [token]) for index, token in enumerate(example.ids.tolist())]
    ids = np.array([token for piece in pieces for token in piece], dtype=np.int32)
    return Example(ids, example.trained.repeat(list(map(len, pieces))))
