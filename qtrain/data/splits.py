"""Sorts a folder's files into splits by their names, and leaves none out.

`datasets` takes any name with a word such as "training" or "dev" in it for a split's, and drops the other files. Here a
word names a split only where it stands alone, as in test.jsonl, or is all that tells two names apart, as in
faq_train.csv and faq_test.csv.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from qtrain.data.values import listed
from qtrain.errors import QtrainError

TRAIN = "train"
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_PUSHED = re.compile(r"data/([\w.]+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names a split's shards
_NOT_WORDS = re.compile(r"-\d{5}-of-\d{5}.*|[-._ \d]")


class _Mention(NamedTuple):
    """A split's word in the name of a folder or a file."""

    split: str
    other_words: tuple[str, ...]


def sort_into_splits(names: Sequence[str]) -> dict[str, list[str]]:
    """`names` are paths within the folder."""
    if not names_splits(names):
        hinted = {mention.split for name in names for mention in _mentions(name)}
        is_one_split = len(hinted) == 1 and all(map(_mentions, names))
        return {split: list(names) for split in (TRAIN, *(hinted if is_one_split else ()))}

    certain = _certain_splits(names)
    splits: dict[str, list[str]] = {}
    unclear = []
    for name in names:
        hinted = {mention.split for mention in _mentions(name)}
        if name in certain or hinted == {TRAIN}:
            splits.setdefault(certain.get(name, TRAIN), []).append(name)
        else:
            unclear.append(name)
    if unclear:
        raise QtrainError(
            f"its files are named for splits, but it is not clear which split these are in: {listed(unclear)}. Put "
            "each in a folder named train, validation or test, or name the files to read and not their folder"
        )
    return splits


def names_splits(names: Sequence[str]) -> bool:
    """Words that may be mere words count if every name has one, and they part the files into training and other."""
    hinted = [{mention.split for mention in _mentions(name)} for name in names]
    return bool(_certain_splits(names)) or (all(hinted) and {TRAIN} < set().union(*hinted))


def _certain_splits(names: Sequence[str]) -> dict[str, str]:
    mentions = {name: _mentions(name) for name in names}
    everywhere = {mention for own in mentions.values() for mention in own}
    # So that faq_test.csv beside faq.csv is not trained on.
    everywhere |= {_Mention(TRAIN, tuple(_words(name)[-1])) for name, own in mentions.items() if not own}
    certain = {}
    for name, own in mentions.items():
        alone = [split for split, words in own if not words]
        paired = [
            split
            for split, words in own
            if any(_Mention(other, words) in everywhere for other in _SPLIT_OF_WORD.values() if other != split)
        ]
        if pushed := _PUSHED.fullmatch(name):
            certain[name] = pushed[1]
        elif found := alone + paired:
            certain[name] = found[0]
    return certain


def _mentions(name: str) -> list[_Mention]:
    return [
        _Mention(_SPLIT_OF_WORD[word], (*words[:at], *words[at + 1 :]))
        for words in _words(name)
        for at, word in enumerate(words)
        if word in _SPLIT_OF_WORD
    ]


def _words(name: str) -> list[list[str]]:
    """Those of each folder, and then the file's."""
    *folders, file = name.lower().split("/")
    parts = [*folders, re.sub(r"\.\w+(\.(gz|bz2|xz|zst|lz4|zip))?$", "", file)]
    return [list(filter(None, _NOT_WORDS.split(part))) for part in parts]
