"""Rows of chats, and what becomes of them."""

import itertools

from qtrain.data.encoding import Encoder
from qtrain.data.examples import read_examples
from qtrain.data.rows import Row


def turn(role):
    return lambda content="", **keys: {"role": role, "content": content, **keys}


system, developer, user, assistant, result = map(turn, ("system", "developer", "user", "assistant", "tool"))


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def examples_of(row, encoder: Encoder):
    """A list of turns stands for a row of them."""
    fields = {"messages": row} if isinstance(row, list) else row
    return read_examples("data", [Row("line 1", fields)], encoder, 10**6)


def bracketed(example, tokenizer):
    """Its text, with «these marks» around what is trained."""
    runs = itertools.groupby(zip(example.ids.tolist(), example.trained, strict=True), key=lambda pair: pair[1])
    texts = ((tokenizer.decode([token for token, _ in run]), trained) for trained, run in runs)
    return "".join(f"«{text}»" if trained else text for text, trained in texts)
