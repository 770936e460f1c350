"""Keeps a user's text from opening or closing a turn.

The tokenizer cannot tell the template's <|im_end|> from one that a message spells out. So while the template renders,
a mark sits inside each of the user's, and afterwards a token with a mark in it is spelt in ordinary ones.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from qtrain.data.long_text import Tokens
from qtrain.data.messages import ROLES
from qtrain.data.values import as_text
from qtrain.errors import QtrainError

# Rare ideographs. A template that prints a list would escape the characters that Unicode reserves for such uses.
_SPARE_CHARACTERS = range(0x20000, 0x2A6D0)
_LOOKED_UP = re.compile(r"""[.'"](\w+)""")  # in a template, as in message.name or message['name']


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))


def spare_characters(value: object) -> tuple[str, str]:
    """Two that occur nowhere in `value`."""
    taken = set(as_text(json.dumps(value, ensure_ascii=False, default=str), "the row"))
    free = (character for character in map(chr, _SPARE_CHARACTERS) if character not in taken)
    if len(spare := list(itertools.islice(free, 2))) < 2:
        raise QtrainError("the row holds every character of CJK Extension B, and qtrain needs two for itself")
    return spare[0], spare[1]


class Literals:
    """`guarded` are the tokens that only a template may write."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, guarded: set[str]) -> None:
        self._backend, self._unknown = tokenizer.backend_tokenizer, tokenizer.unk_token_id
        self._spellings = {tokenizer.convert_tokens_to_ids(token): token for token in guarded}
        self._is_guarded = np.bincount(list(self._spellings), minlength=max(self._spellings) + 2).astype(bool)
        self._whole = any_of(guarded)
        # What a template prints after, before or around these could complete them.
        markup = [token for token in guarded if not (token[0].isalnum() or token[-1].isalnum())]
        self._beginnings = {token[:cut] for token in markup for cut in range(1, len(token))}
        self._endings = {token[cut:] for token in markup for cut in range(1, len(token))}
        self._insides = {token[cut:-cut] for token in markup for cut in (1, 2)} - {"", *ROLES}
        self._insides -= set(_LOOKED_UP.findall(str(tokenizer.chat_template)))  # it would not know them with a mark
        self._longest = max(map(len, guarded))
        self._known: dict[str, list[int]] = {}

    def are_guarded(self, ids: NDArray[np.int32]) -> NDArray[np.bool_]:
        return self._is_guarded.take(ids, mode="clip")

    def marked(self, value: Any, mark: str) -> Any:
        if isinstance(value, list | tuple):
            return [self.marked(item, mark) for item in value]
        if isinstance(value, dict):
            return {self.marked(key, mark): self.marked(item, mark) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        text = self._whole.sub(lambda match: match[0][0] + mark + match[0][1:], value)
        words, lengths = text.strip(), range(1, min(self._longest, len(text) + 1))
        if words in self._insides or any(words[-length:] in self._beginnings for length in lengths):
            end = len(text.rstrip())
            text = text[:end] + mark + text[end:]
        if any(words[:length] in self._endings for length in lengths):
            second = len(text) - len(text.lstrip()) + 1
            text = text[:second] + mark + text[second:]
        return text

    def spelt_out(self, text: str, tokens: Tokens, marks: NDArray[np.int64]) -> dict[int, list[int]]:
        """Ordinary tokens for each guarded one that is the user's, by its index. Each mark followed text[mark - 1]."""
        marks = marks[slice(*np.searchsorted(marks, [tokens.first[0], tokens.last[-1]], "right"))]
        marked = set(np.searchsorted(tokens.last, marks).tolist())
        found = {}
        for index in np.flatnonzero(self.are_guarded(tokens.ids)).tolist():
            spelling, token = text[tokens.first[index] : tokens.last[index]], int(tokens.ids[index])
            # A template writes a token exactly. A look-alike that the tokenizer normalised into one is the user's.
            is_look_alike = self._spellings[token] not in spelling and token != self._unknown
            if is_look_alike or (index in marked and self._spellings[token] in spelling):
                found[index] = self._ordinary(spelling)
        return found

    def _ordinary(self, spelling: str) -> list[int]:
        if spelling not in self._known:
            ids = self._mid_text(spelling)
            if not self._spellings.keys().isdisjoint(ids):  # the vocabulary proper has the token too
                ids = [token for character in spelling for token in self._mid_text(character)]
            self._known[spelling] = ids
        return self._known[spelling]

    def _mid_text(self, text: str) -> list[int]:
        """After a digit, which joins nothing, since many tokenizers put a space before the start of a text."""
        tokens = self._without_added_tokens.encode("0" + text)
        return [token for token, (_, last) in zip(tokens.ids, tokens.offsets, strict=True) if last > 1]

    @functools.cached_property
    def _without_added_tokens(self) -> Tokenizer:
        plain = Tokenizer(self._backend.model)
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        return plain
