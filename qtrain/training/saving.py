"""When a run writes a checkpoint, and when it keeps one ready in the host's memory.

A launcher allows five seconds after a signal. A quick update ends in time to be saved. Before work that may not, the
ranks gather a snapshot, which the writer can save from another thread, with no need of them or of the GPU.
"""

import math
import time

from qtrain.training.run import Run

_QUICK_SECONDS = 2.0  # leaves three for the save
_QUICK_SECONDS_PER_GB = 2.0  # a larger state takes that long to write anyway, and is too dear to copy more often


class Saving:
    """Every rank must make the same calls with the same values."""

    def __init__(self, run: Run, done: int) -> None:
        self._run, self._saved, self._held, self._saved_at = run, done, done, time.monotonic()
        self._quick_seconds = max(_QUICK_SECONDS, _QUICK_SECONDS_PER_GB * run.state_bytes / 1e9)
        self._quick_tokens = 0.0  # an update of no more than this is expected to be quick

    def unsaved_minutes(self) -> float:
        """By this rank's clock."""
        return (time.monotonic() - self._saved_at) / 60

    def is_due(self, done: int, unsaved_minutes: float) -> bool:
        steps, minutes = self._run.settings.save_steps, self._run.settings.save_minutes
        return bool(steps and done % steps == 0) or 0 < minutes <= unsaved_minutes

    def before_update(self, done: int, tokens: int) -> None:
        if tokens > self._quick_tokens:
            self.hold(done)

    def after_update(self, tokens: int, seconds: float) -> None:
        self._run.output.hold(None)
        if seconds > self._quick_seconds:
            self._quick_tokens = 0
        else:  # at worst, time goes with the square of the tokens
            self._quick_tokens = max(self._quick_tokens, tokens * math.sqrt(self._quick_seconds / seconds))

    def hold(self, done: int) -> None:
        if done not in (self._saved, self._held):
            self._run.output.hold(self._run.snapshot(done))
            self._held = done

    def save(self, done: int) -> None:
        if done != self._saved:
            self._run.save(done)
            self._saved, self._saved_at = done, time.monotonic()
