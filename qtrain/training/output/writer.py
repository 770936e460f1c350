"""All that a run writes. The first process writes it, and every process learns of a fault."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from qtrain.distributed.agreement import failing_together, from_every_rank
from qtrain.durable import locked
from qtrain.errors import QtrainError
from qtrain.settings import TrainSettings
from qtrain.training.output import run_folder
from qtrain.training.output.evaluations import Evaluations
from qtrain.training.output.metrics import append_metrics, read_metrics, rewind_metrics
from qtrain.training.output.publishing import adopt_published, publish, publish_adapter
from qtrain.training.output.settings_file import SETTINGS_FILE, write_settings
from qtrain.training.output.summary import PLOT_FILE, Summary


class Snapshot(NamedTuple):
    """A checkpoint in the host's memory."""

    step: int
    fill: Callable[[Path], None]  # writes its files, and needs neither another rank nor the GPU


class Output:
    """Every rank must make the same calls. Until `open`, a folder that holds no run is left as it is."""

    def __init__(self, settings: TrainSettings, is_writer: bool, locks: ExitStack) -> None:
        self._is_writer, self._locks = is_writer, locks
        self.fault: QtrainError | OSError | None = None  # met by `log`, and raised by the next call that all ranks join
        self.evaluations, self._keeps_best = Evaluations(), settings.keeps_best
        self._held: Snapshot | None = None
        self._saving, self._last_tried = threading.Lock(), 0
        with failing_together():
            folder = run_folder.choose_folder(settings.output_dir, settings.resume)
            self._is_new = not (folder / SETTINGS_FILE).exists()
            if settings.resume and self._is_new and not settings.data:
                raise QtrainError(
                    f"{folder} holds no run to resume; check output_dir. To start one, pass --data or drop --resume"
                )
            if is_writer:
                run_folder.require_writable(folder)
                if not self._is_new:  # at once, so as not to load a model beside the run that is still going
                    locks.enter_context(locked(folder))
        self.folder = folder if settings.output_dir else from_every_rank(folder)[0]

    def open(self, settings: TrainSettings, done: int, evaluates_again: bool) -> None:
        with failing_together():
            if self._is_writer:
                if not (settings.output_dir or settings.resume):
                    self.folder = run_folder.make_next_folder()
                if self._is_new:
                    self._locks.enter_context(locked(self.folder))
                    run_folder.require_unused(self.folder)  # another run may have come and gone while this one loaded
                write_settings(self.folder, settings)
                rewind_metrics(self.folder, done, evaluates_again)
                adopt_published(self.folder)
                self.evaluations = Evaluations.of(self.folder)
                run_folder.prune(self.folder, self._best_first())
        self.evaluations = from_every_rank(self.evaluations)[0]
        if not settings.output_dir:
            self.folder = from_every_rank(self.folder)[0]

    def log(self, line: dict[str, Any]) -> None:
        """Asking the other ranks at every step would make them wait for their GPUs."""
        if self._is_writer and not self.fault:
            try:
                append_metrics(self.folder, line)
            except (QtrainError, OSError) as error:
                self.fault = error

    def raise_fault(self) -> None:
        with failing_together():
            self._may_write()

    def save(self, snapshot: Snapshot) -> None:
        with failing_together(), self._saving:
            if self._may_write():
                self._write(snapshot)

    def hold(self, snapshot: Snapshot | None) -> None:
        """For `save_held`."""
        with self._saving:
            self._held = snapshot if self._is_writer else None

    def save_held(self) -> int | None:
        """Return its step. Unlike the other calls, this is for one rank alone, and for any thread."""
        with self._saving:
            if not (held := self._held) or held.step == self._last_tried:
                return None
            self._last_tried = held.step  # it stays held: freeing pinned memory could spoil a graph's recording
            self._write(held)
            return held.step

    def publish_adapter(self, done: int) -> int:
        """The last one, or the best. Return its step."""
        kept = done
        with failing_together():
            if self._may_write() and run_folder.last_checkpoint(self.folder):
                kept = run_folder.first_saved(self.folder, self._best_first()) or done
                publish_adapter(self.folder / f"checkpoint-{kept}", self.folder)
        return from_every_rank(kept)[0]

    def publish_summary(
        self, done: int, kept: int, peak_bytes: int, prompt: list[str], make_card: Callable[[Summary], bytes]
    ) -> None:
        with failing_together():
            if self._may_write():
                from qtrain.training.output.loss_plot import loss_plot  # matplotlib takes half a second to import

                summary = Summary(
                    self.folder, done, read_metrics(self.folder), peak_bytes, prompt, kept if self._keeps_best else None
                )
                publish(self.folder, {PLOT_FILE: loss_plot(summary), run_folder.CARD_FILE: make_card(summary)})
                print(f"\n{summary}", flush=True)

    def _write(self, snapshot: Snapshot) -> None:
        if not run_folder.has_checkpoint(self.folder, snapshot.step):
            with run_folder.new_checkpoint(self.folder, snapshot.step) as checkpoint:
                snapshot.fill(checkpoint)
            run_folder.prune(self.folder, self._best_first())

    def _best_first(self) -> list[int]:
        return self.evaluations.best_first if self._keeps_best else []

    def _may_write(self) -> bool:
        if self.fault:
            raise self.fault
        return self._is_writer
