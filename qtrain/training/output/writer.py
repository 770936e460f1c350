"""All that a run writes. The first process writes it, and every process learns of a fault."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from qtrain.distributed.agreement import failing_together, from_every_rank
from qtrain.durable import locked
from qtrain.errors import QtrainError
from qtrain.training.output import run_folder
from qtrain.training.output.metrics import append_metrics, read_metrics, rewind_metrics
from qtrain.training.output.publishing import adopt_published, publish, publish_adapter
from qtrain.training.output.settings_file import SETTINGS_FILE, write_settings
from qtrain.training.output.summary import PLOT_FILE, Summary
from qtrain.training.settings import TrainSettings


class Output:
    """Every rank must make the same calls. Until `open`, a folder that holds no run is left as it is."""

    def __init__(self, settings: TrainSettings, is_writer: bool, locks: ExitStack) -> None:
        self._is_writer, self._locks = is_writer, locks
        self.fault: QtrainError | OSError | None = None  # met by `log`, and raised by the next call that all ranks join
        with failing_together():
            folder = run_folder.choose_folder(settings.output_dir, settings.resume)
            self._is_new = not (folder / SETTINGS_FILE).exists()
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
                run_folder.prune(self.folder)
                write_settings(self.folder, settings)
                rewind_metrics(self.folder, done, evaluates_again)
                adopt_published(self.folder)
        if not settings.output_dir:
            self.folder = from_every_rank(self.folder)[0]

    def log(self, line: dict[str, Any]) -> None:
        """Asking the other ranks at every step would make them wait for their GPUs."""
        if self._is_writer and not self.fault:
            try:
                append_metrics(self.folder, line)
            except (QtrainError, OSError) as error:
                self.fault = error

    def save(self, done: int, fill: Callable[[Path], None]) -> None:
        with failing_together():
            if self._may_write():
                with run_folder.new_checkpoint(self.folder, done) as checkpoint:
                    fill(checkpoint)

    def publish_adapter(self) -> None:
        with failing_together():
            if self._may_write() and (checkpoint := run_folder.last_checkpoint(self.folder)):
                publish_adapter(checkpoint, self.folder)

    def publish_summary(self, done: int, peak_bytes: int, card_of: Callable[[Summary], bytes]) -> None:
        with failing_together():
            if self._may_write():
                from qtrain.training.output.loss_plot import loss_plot  # matplotlib takes half a second to import

                summary = Summary(self.folder, done, read_metrics(self.folder), peak_bytes)
                publish(self.folder, {PLOT_FILE: loss_plot(summary), run_folder.CARD_FILE: card_of(summary)})
                print(f"\n{summary}", flush=True)

    def _may_write(self) -> bool:
        if self.fault:
            raise self.fault
        return self._is_writer
