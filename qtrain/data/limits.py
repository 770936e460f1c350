"""How large a row may be. Each limit is far above real use; docs/data.md states them."""

from qtrain.errors import QtrainError

ROW_CHARACTERS = 2**24  # about four million tokens
NESTING = 64
TURNS = 10_000
CHAT_CHARACTERS = 2**25  # in all the examples that one chat becomes
UNBROKEN_CHARACTERS = 2**20  # given to the tokenizer at once

TOO_LONG = f"the row has more than {ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested too deeply, past {NESTING} levels"
TOO_MANY_EXAMPLES = (
    f"the chat template needs an example for each answer, and this chat's come to more than {CHAT_CHARACTERS:,} "
    "characters; split the conversation"
)


def require_within_limits(value: object) -> None:
    level, characters = [value], 0
    for _ in range(NESTING + 1):
        characters += sum(len(item) for item in level if isinstance(item, str))
        if characters > ROW_CHARACTERS:
            raise QtrainError(TOO_LONG)
        if not (nests := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
    raise QtrainError(TOO_DEEP)
