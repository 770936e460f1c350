"""The flags with which `qtrain generate` asks what one of a run's own examples asks."""

import itertools
from collections.abc import Iterable
from contextlib import suppress

from qtrain.data.encoding import Encoder, Example
from qtrain.errors import QtrainError

_SEARCHED, _MOST_TOKENS = 100, 200  # a prompt must fit on a few lines
_DOCUMENT_START = 8  # tokens
_PLACEHOLDER = "Your question"


def sample_prompt(examples: Iterable[Example], encoder: Encoder, has_chats: bool) -> list[str]:
    """From the first example that is short. With none, a greeting."""
    for example in itertools.islice(examples, _SEARCHED):
        is_document = example.trained[1:].all()
        ids = example.ids[: _DOCUMENT_START if is_document else example.trained.argmax()].tolist()
        if len(ids) <= _MOST_TOKENS and (flags := _flags(ids, encoder, has_chats)):
            return flags
    return ["--prompt", "Hello"]


def _flags(ids: list[int], encoder: Encoder, has_chats: bool) -> list[str] | None:
    """Only those that give these very tokens."""

    def decoded(tokens: list[int]) -> str:
        return encoder.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    text = decoded(ids)
    if has_chats:
        with suppress(QtrainError):  # a template may refuse a lone question
            before, _, after = decoded(encoder.encode_question(_PLACEHOLDER)).partition(_PLACEHOLDER)
            question = text.removeprefix(before).removesuffix(after)
            if _can_be_typed(question) and encoder.encode_question(question) == ids:
                return ["--prompt", question]
    for prompt in (decoded(ids[1:]), text):  # without the start token, if that is added again
        if _can_be_typed(prompt) and encoder.encode_prompt(prompt) == ids:
            return [*["--raw"] * has_chats, "--prompt", prompt]
    return None


def _can_be_typed(text: str) -> bool:
    """Nor may the data's control characters reach the terminal."""
    return bool(text.strip()) and not text.startswith("--") and text.replace("\n", "").isprintable()
