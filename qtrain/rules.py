"""Settings that differ from module to module, such as `down_proj=int8,layers.0=none,nf4`.

A pattern matches whole parts of a dotted name, and may have the shell's wildcards. The first rule that matches decides.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from qtrain.errors import QtrainError

EVERY = "*"


@dataclass(frozen=True)
class Rules:
    setting: str
    choices: dict[str, str]  # by pattern

    @classmethod
    def parse(cls, setting: str, given: object, allowed: Collection[str]) -> Self:
        """From a mapping, or from text, in which a choice with no pattern is for every module."""
        if isinstance(given, Mapping):
            pairs = [(pattern, "none" if choice is None else choice) for pattern, choice in given.items()]
        else:
            rules = (rule.rpartition("=") for rule in str(given).split(","))
            pairs = [(pattern.strip() if equals else EVERY, choice.strip()) for pattern, equals, choice in rules]
        for index, (pattern, choice) in enumerate(pairs):
            if not isinstance(choice, str) or choice not in allowed:
                verb = "is" if len(pairs) == 1 and pattern == EVERY else "names"
                raise QtrainError(f"{setting} {verb} {choice!r}; choose from {', '.join(allowed)}")
            if any(earlier in (EVERY, pattern) for earlier, _ in pairs[:index]):
                raise QtrainError(f"{setting}'s rule for {pattern} comes too late: the first that matches decides")
        return cls(setting, dict(pairs))

    def __str__(self) -> str:
        """As `parse` reads it. No name has a comma, so a wildcard's brackets match the same without theirs."""
        rules = (f"{pattern.replace(',', '')}={choice}" for pattern, choice in self.choices.items())
        return ",".join(rule.removeprefix(f"{EVERY}=") for rule in rules)

    def choose(self, names: Iterable[str]) -> dict[str, str]:
        """The choice for each name that has one."""
        names = list(names)
        chosen: dict[str, str] = {}
        for pattern, choice in reversed(self.choices.items()):
            if not (found := [name for name in names if matches(pattern, name)]) and pattern != EVERY:
                kinds = ", ".join(sorted({name.rpartition(".")[2] for name in names})) or "none"
                raise QtrainError(f"{self.setting} names {pattern}, but the layers that it can apply to are {kinds}")
            chosen |= dict.fromkeys(found, choice)
        return {name: chosen[name] for name in names if name in chosen}


def matches(pattern: str, name: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
