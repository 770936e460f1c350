"""Compares two runs of a stand-in, and says in words what went wrong."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qtrain.errors import first_line

TOLERANCE = 1e-4  # of each tensor's norm; float32's own rounding gives about 1e-6

Outcome = dict[str, Tensor]  # the output, and each adapter's gradients


class Differs(Exception):
    pass


def compare(actual: Outcome, expected: Outcome) -> None:
    """A gradient may be zero but for rounding."""
    floor = 0.01 * max(float(value.norm()) for name, value in expected.items() if name.startswith("gradient"))
    for name, value in expected.items():
        size = max(float(value.norm()), floor if name.startswith("gradient") else 0)
        if not (error := float((actual.get(name, 0) - value).norm()) / size) <= TOLERANCE:
            raise Differs(f"gives another {name} ({error:.1e} apart)")


def failure(work: Callable[[], Any]) -> str | None:
    """What went wrong, as the end of a sentence."""
    try:
        work()
    except Differs as difference:
        return str(difference)
    except Exception as error:  # noqa: BLE001  any family's code may raise anything
        return f"raises {type(error).__name__}: {first_line(error).rstrip('.')}"
    return None
