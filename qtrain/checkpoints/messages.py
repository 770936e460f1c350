"""Short errors for other people's files, whatever those hold and whichever library reads them."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import StrictDataclassError

from qtrain.errors import QtrainError

_LONGEST = 800  # characters

# transformers and torch use a file's values unchecked, so a bad one raises what Python does at its first use.
_FROM_BAD_VALUES = (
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
        if isinstance(error, QtrainError) or not (is_from_rust or isinstance(error, _FROM_BAD_VALUES)):
            raise
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error) or repr(error)
        raise QtrainError(_one_line(f"{fault}: {reason.partition('Exception raised from')[0]}")) from error


@contextmanager
def brief_errors() -> Iterator[None]:
    """A message may quote a name or a value of any length."""
    try:
        yield
    except QtrainError as error:
        error.args = (_one_line(str(error)),)
        raise


def _one_line(text: str) -> str:
    line = " ".join(filter(None, map(str.strip, text.splitlines())))
    return line if len(line) <= _LONGEST else f"{line[: _LONGEST // 2]} ... {line[-_LONGEST // 2 :]}"
