"""Short errors for other people's files, whatever those hold and whichever library reads them."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import StrictDataclassError

from qtrain.errors import QtrainError

_LONGEST = 800  # characters

# transformers, PEFT and torch use a file's values unchecked, so a bad one raises what Python does at its first use.
FROM_BAD_VALUES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    ImportError,
    LookupError,
    RuntimeError,
    StrictDataclassError,
    TypeError,
    ValueError,
    re.error,
    struct.error,
)


@contextmanager
def library_errors_as(fault: str) -> Iterator[None]:
    """For a call that gives a file's content to a library. Other kinds of error pass through."""
    try:
        yield
    except BaseException as error:
        # tokenizers raises bare Exceptions, and panics of a class that cannot be imported.
        is_from_rust = type(error) is Exception or type(error).__module__ == "pyo3_runtime"
        if isinstance(error, QtrainError) or not (is_from_rust or isinstance(error, FROM_BAD_VALUES)):
            raise
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error) or repr(error)
        raise QtrainError(_abridged(f"{fault}: {reason.partition('Exception raised from')[0]}")) from error


@contextmanager
def brief_errors() -> Iterator[None]:
    """A message may quote a name or a value of any length."""
    try:
        yield
    except QtrainError as error:
        error.args = (_abridged(str(error)),)
        raise


def _abridged(text: str) -> str:
    """Unlike `one_line`, it keeps runs of spaces: a message of ours may quote a name that has them."""
    line = " ".join(filter(None, map(str.strip, text.splitlines())))
    return line if len(line) <= _LONGEST else f"{line[: _LONGEST // 2]} ... {line[-_LONGEST // 2 :]}"
