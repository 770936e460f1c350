"""Holds SIGTERM and Ctrl-C back, so that the trainer can finish its update and save."""

import os
import signal
from contextlib import suppress
from typing import Self


class StopRequest:
    """Inside it, a signal is only noted. A second Ctrl-C interrupts as usual.

    A second SIGTERM does not: a launcher sends its own on top of the one that the whole process group got.
    """

    def __init__(self) -> None:
        self.signal = 0

    def __enter__(self) -> Self:
        heeded = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, self._note) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self.signal = self.signal or number
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
            with suppress(BrokenPipeError):  # Ctrl-C ends a `tee` too
                os.write(2, b"\nSaving after this update. Ctrl-C again stops at once.\n")  # `print` is not reentrant
