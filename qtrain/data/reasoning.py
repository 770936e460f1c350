"""An assistant's reasoning, which a row may hold in a key of the turn or inside the answer, between <think> tags.

A message holds it apart from the answer in either case, and knows enough to put it back as it was written.
"""

from typing import Any

OPEN, CLOSE = "<think>", "</think>"
KEYS = ("reasoning_content", "thinking", "reasoning")
KEY = KEYS[0]
OPENING = "reasoning opened by"  # what the answer had in front of it; no key of a user's has spaces


def set_apart(message: dict[str, Any]) -> dict[str, Any]:
    """The opening tag may be absent, as it is from what a model wrote after a prompt that ended with one."""
    inside, closed, answer = message["content"].partition(CLOSE)
    before, opened, reasoning = inside.partition(OPEN) if OPEN in inside else ("", "", inside)
    if not closed or before.strip() or message.get(KEY, reasoning).strip() != reasoning.strip():
        return message
    return message | {"content": answer, KEY: reasoning, OPENING: before if opened else None}


def spaced(message: dict[str, Any]) -> tuple[str, str]:
    """The reasoning and the answer, with the white space that they have on either side of the closing tag."""
    if OPENING in message:
        return message[KEY], message["content"]
    return f"\n{message[KEY].strip()}\n", f"\n\n{message['content']}"


def in_answer(message: dict[str, Any], opened: bool = False) -> dict[str, Any]:
    """With `opened`, the opening tag is left out."""
    if KEY not in message:
        return message
    before = message.get(OPENING, "")
    opening = "" if opened or before is None else before + OPEN
    return without(message) | {"content": opening + CLOSE.join(spaced(message))}


def without(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in (KEY, OPENING)}
