"""Tries the regular expressions in other people's files, since one that backtracks can run for years.

They are tried in another process, which can be stopped, as `re` cannot. The `regex` package has a timeout, but it is
quick on some patterns that stall `re`, and PEFT runs an adapter's with `re`.
"""

import json
import subprocess
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from qtrain.errors import QtrainError

if TYPE_CHECKING:
    from peft import PeftConfig

_SECONDS = 5.0  # for all of a file's patterns; real ones take milliseconds
_TRIAL = """
import json, re, sys
method, patterns, names = json.load(sys.stdin)
for pattern in patterns:
    print(flush=True)
    list(map(getattr(re.compile(pattern), method), names))
"""

# As PEFT wraps each entry of these fields.
_PEFT_FORMS = {
    "rank_pattern": r"(.*\.)?({})",
    "alpha_pattern": r"(.*\.)?({})",
    "modules_to_save": r"(^|.*\.){}($|\..*)",
    "layers_pattern": r"(?:^|.*?\.){}\.\d+\..*",
}

Pattern = tuple[str, str]  # the field that holds it, and the expression


def require_quick(patterns: Iterable[Pattern], names: Iterable[str], method: Literal["match", "fullmatch"]) -> None:
    if not (patterns := list(patterns)):
        return
    task = json.dumps([method, [pattern for _, pattern in patterns], list(names)]).encode()
    try:
        command = [sys.executable, "-I", "-S", "-c", _TRIAL]
        subprocess.run(command, input=task, capture_output=True, timeout=_SECONDS, check=True)
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as error:
        if not error.stdout:
            raise QtrainError(f"{sys.executable} did not start, to try the patterns in {patterns[0][0]}") from error
        field, pattern = patterns[error.stdout.count(b"\n") - 1]  # a line for each that was begun
        if isinstance(error, subprocess.TimeoutExpired):
            fault = f"takes over {_SECONDS:g} seconds to match the layers' names; write it without nested repeats"
        else:
            reason = error.stderr.decode(errors="replace").strip().rpartition("\n")[2].partition(": ")[2]
            fault = f"is not a regular expression: {reason}"
        raise QtrainError(f"the {field} pattern {pattern!r} {fault}") from error


def require_quick_adapter_patterns(config: "PeftConfig", modules: Iterable[str]) -> None:
    """Call this before PEFT is given a config that came from a file."""
    whole = {field: getattr(config, field, None) for field in ("target_modules", "exclude_modules")}
    patterns = [(field, value) for field, value in whole.items() if isinstance(value, str) and value != "all-linear"]
    for field, form in _PEFT_FORMS.items():
        if value := getattr(config, field, None):
            entries = value if isinstance(value, list | dict) else [value]
            patterns += [(field, form.format(entry)) for entry in entries]
    require_quick(patterns, modules, "fullmatch")
