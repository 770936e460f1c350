"""Which of a run's steps is the best so far, and whether a better one is still expected."""

from dataclasses import dataclass, field


@dataclass
class Evaluations:
    losses: dict[int, float] = field(default_factory=dict)  # on the held-out data, by step

    @property
    def best_first(self) -> list[int]:
        """Step 0 has no adapter of its own."""
        return sorted(self.losses.keys() - {0}, key=lambda step: (self.losses[step], step))

    @property
    def since_best(self) -> int:
        """How many came after the lowest, which may be step 0's."""
        lowest = min(self.losses, key=lambda step: (self.losses[step], step), default=0)
        return sum(step > lowest for step in self.losses)
