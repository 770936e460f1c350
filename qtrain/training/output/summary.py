"""What a run came to, in the words that the trainer prints and the model card repeats."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from qtrain.training.output.metrics import Line
from qtrain.training.output.run_folder import CARD_FILE

PLOT_FILE = "loss.png"


@dataclass(frozen=True)
class Summary:
    """It is made from the metrics, so it covers a resumed run from its first step."""

    folder: Path
    steps: int
    metrics: list[Line]
    peak_bytes: int  # on any one GPU; 0 without one
    prompt: Sequence[str] = ("--prompt", "Hello")  # the flags to try the adapter with
    best: int | None = None  # the step whose adapter it ended with, if it kept the best

    def series(self, name: str) -> dict[int, float]:
        return {line["step"]: line[name] for line in self.metrics if line.get(name) is not None}

    def results(self) -> dict[str, str]:
        results = {"Steps": f"{self.steps:,}"}
        if (seconds := sum(self.series("seconds").values())) > 0:
            tokens, counted = sum(self.series("tokens").values()), len(self.series("seconds"))
            part = "" if counted == self.steps else f", for the {counted:,} steps with counts"
            results["Tokens"] = f"{tokens:,}{part}"
            results["Time in updates"] = f"{_duration(seconds)}{part}"
            results["Speed"] = f"{tokens / seconds:,.{0 if tokens > 100 * seconds else 1}f} tokens/s"
        for title, name in (("Training loss", "loss"), ("Held-out loss", "eval_loss")):
            if losses := self.series(name):
                ends = sorted({min(losses), max(losses)})
                results[title] = ", ".join(f"{losses[step]:.4f} at step {step:,}" for step in ends)
        if self.best and self.best in (losses := self.series("eval_loss")):
            lowest = min(losses, key=lambda step: (losses[step], step != self.best))
            rank = "the best" if lowest == self.best else f"the best that was saved, but worse than step {lowest:,}"
            results["Kept"] = f"Step {self.best:,}, with a held-out loss of {losses[self.best]:.4f}: {rank}"
        if self.peak_bytes:
            results["Peak GPU memory"] = f"{self.peak_bytes / 2**30:.2f} GiB allocated"
        return results

    def commands(self) -> dict[str, str]:
        folder = self.folder if self.folder.name not in ("", "..") else self.folder.resolve()  # "." takes no suffix
        adapter, merged = shlex.quote(str(folder)), shlex.quote(f"{folder}-merged")
        return {
            "Try it": f"qtrain generate --adapter {adapter} {shlex.join(self.prompt)}",
            "Export it": f"qtrain merge --adapter {adapter} --output_dir {merged}",
        }

    def __str__(self) -> str:
        places = {"Adapter": self.folder, "Model card": self.folder / CARD_FILE, "Loss plot": self.folder / PLOT_FILE}
        rows = self.results() | places | self.commands()
        return "\n".join(f"{title:<17}{value}" for title, value in rows.items())


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
