"""Which of a run's steps is the best so far, and whether a better one is still expected."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from qtrain.training.output.metrics import read_metrics


@dataclass
class Evaluations:
    losses: dict[int, float] = field(default_factory=dict)  # on the held-out data, by step

    @classmethod
    def of(cls, run: Path) -> Self:
        return cls({line["step"]: line["eval_loss"] for line in read_metrics(run) if line.get("eval_loss") is not None})

    @property
    def best_first(self) -> list[int]:
        """Step 0 has no adapter of its own."""
        return sorted(self.losses.keys() - {0}, key=lambda step: (self.losses[step], step))

    @property
    def since_best(self) -> int:
        """How many came after the lowest, which may be step 0's."""
        lowest = min(self.losses, key=lambda step: (self.losses[step], step), default=0)
        return sum(step > lowest for step in self.losses)
