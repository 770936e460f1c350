"""Turns the polite ways of ending a process into a request that the trainer save and stop."""

import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from qtrain.distributed.agreement import Alarm

# Schedulers send the last three as warnings. Windows has only the first two.
_POLITE = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_HANGUP = getattr(signal, "SIGHUP", signal.SIGTERM)
_SET_BY_LAUNCHERS = {"ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID"}
_POLL_SECONDS = 0.2


class StopRequest:
    """Make it early, while the launcher is still this process's parent.

    A launcher dies of the signals that it does not pass on, so its death counts as a hang-up. Any other parent may go,
    as the shell of a job under `nohup` does.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._launcher = os.getppid() if _SET_BY_LAUNCHERS & os.environ.keys() else None

    def hang_up(self) -> None:
        self._note(_HANGUP)

    @contextmanager
    def heeded(self, rescue: Callable[[], None]) -> Iterator[None]:
        """Inside it, a signal is only noted, and from then on another thread keeps calling `rescue`.

        A second Ctrl-C interrupts as usual. A second SIGTERM does not: a launcher sends its own on top of the one that
        the whole process group got. Every rank must enter this.
        """
        known = [getattr(signal, name) for name in _POLITE if hasattr(signal, name)]
        numbers = [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
        # Python's handlers wait until the main thread returns from C++. The wakeup socket gets the number at once.
        receiver, sender = socket.socketpair()
        sender.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=(receiver, numbers, Alarm(), rescue), daemon=True)
        watcher.start()
        with ExitStack() as undo:
            undo.callback(watcher.join)
            undo.callback(sender.close)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
            for number in numbers:
                undo.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def _watch(self, receiver: socket.socket, numbers: list[int], alarm: Alarm, rescue: Callable[[], None]) -> None:
        with receiver:
            while True:
                if select.select([receiver], [], [], _POLL_SECONDS)[0]:
                    if not (received := receiver.recv(1)):
                        return
                    if received[0] in numbers:
                        self._note(received[0])
                if self._launcher not in (None, os.getppid()):
                    self.hang_up()
                self._note(self.signal or alarm.heard())
                if self.signal:
                    alarm.sound(self.signal)
                    rescue()

    def _handle(self, number: int, _: object) -> None:
        self._note(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
            with suppress(OSError):  # Ctrl-C ends a `tee` too
                os.write(2, b"\nSaving after this update. Ctrl-C again stops at once.\n")  # `print` is not reentrant

    def _note(self, number: int) -> None:
        if number and not self.signal:
            self.signal = number
