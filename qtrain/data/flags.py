"""Reads the keys by which data files say that a turn is to be seen but not trained."""

import re
from typing import Any

from qtrain.data.values import is_missing
from qtrain.errors import QtrainError

# Each key, and the value of it that means "train this".
FLAGS = dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "train", "training", "trainable"), True)
FLAGS["masked"] = False
_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_LIKE_A_FLAG = re.compile("loss|train|mask|weight|learn|supervis|label|ignore|skip|exclude|grad(?!e)")


def asks_for_training(keys: dict[str, Any], place: str) -> bool | None:
    """None if no key says. `mask` and the like are refused, since tools differ on which way they point."""
    wishes = set()
    for key, value in keys.items():
        if is_missing(value):
            continue
        setting = _setting(value)
        if key in FLAGS:
            if setting is None:
                raise QtrainError(
                    f"{place} has {key} {str(value)[:40]!r}, but a turn is trained whole or not at all; use 1 or 0"
                )
            wishes.add(setting == FLAGS[key])
        elif _LIKE_A_FLAG.search(key) and (setting is not None or (value and isinstance(value, int | float | list))):
            raise QtrainError(
                f"{place} has the key {key[:40]!r}, which may say whether to train it, but qtrain does not know it; "
                'remove it, and give a turn that is not to be trained "weight": 0'
            )
    if len(wishes) > 1:
        raise QtrainError(f"{place} has one key that says to train it and another that says not to")
    return wishes.pop() if wishes else None


def _setting(value: object) -> bool | None:
    if isinstance(value, int | float):
        return bool(value) if value in (0, 1) else None
    return _VALUES.get(value.strip().lower()) if isinstance(value, str) else None
