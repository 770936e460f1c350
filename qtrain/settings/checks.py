"""Checks that several commands' settings share."""

import math

from qtrain.errors import QtrainError

_LARGEST_COUNT = 10**12  # far beyond use, and far from overflowing a tensor's size


def require_kv_bits(settings: object, name: str) -> None:
    if (bits := getattr(settings, name)) not in (None, 1, 2, 4):
        raise QtrainError(f"{name} is {bits}, but a codebook cache takes 1, 2 or 4")


def require_at_least(settings: object, least: int, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and not least <= value < math.inf:
            raise QtrainError(f"{name} is {value}, but must be at least {least}")
        if isinstance(value, int) and value > _LARGEST_COUNT:
            raise QtrainError(f"{name} is {value}, but must be at most {_LARGEST_COUNT:,}")
