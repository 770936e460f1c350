"""The progress bar, whose terminal or pipe may go at any time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


class Progress:
    """A write that fails calls `hang_up`, where an exception would lose the updates since the last checkpoint."""

    def __init__(self, done: int, total: int, is_shown: bool, hang_up: Callable[[], None]) -> None:
        self._is_shown, self._hang_up = is_shown, hang_up
        self._bar = tqdm(total=total, initial=done, unit="step", disable=not is_shown)

    def advance(self, loss: float, speed: float) -> None:
        with self._writing():
            self._bar.set_postfix(loss=f"{loss:.3f}", tokens_per_s=round(speed), refresh=False)
            self._bar.update()

    def say(self, text: str) -> None:
        if self._is_shown:
            with self._writing():
                self._bar.write(text)

    def close(self) -> None:
        with self._writing():
            self._bar.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._hang_up()
