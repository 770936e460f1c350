"""The `qtrain` command."""

import argparse
import importlib
import io
import logging
import signal
import sys
import warnings
from collections.abc import Sequence

from qtrain import settings
from qtrain.cli.flags import parse_settings
from qtrain.errors import QtrainError, allocating, writing

logger = logging.getLogger("qtrain")

_BROKEN_PIPE = 141  # as a shell reports it
_HOW_TO_CONTINUE = {
    "train": "; --resume continues from the last checkpoint",
    "quantize": "; the same command continues from the last whole block",
}

# Each command's settings, and where its function is. That is imported late, so that help and typos come at once.
_COMMANDS: dict[str, tuple[type, str, str]] = {
    "train": (settings.TrainSettings, "qtrain.training.loop", "train"),
    "data": (settings.ShowDataSettings, "qtrain.cli.show_data", "show_data"),
    "eval": (settings.EvalSettings, "qtrain.cli.evaluate", "evaluate"),
    "generate": (settings.GenerateSettings, "qtrain.cli.generate", "generate"),
    "merge": (settings.MergeSettings, "qtrain.cli.merge", "merge_adapter"),
    "quantize": (settings.QuantizeSettings, "qtrain.cli.quantize", "quantize"),
    "calibrate-kv": (settings.CalibrateKvSettings, "qtrain.cli.calibrate_kv", "calibrate_kv"),
    "inspect": (settings.InspectSettings, "qtrain.cli.inspect", "inspect"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    command, flags = _choose_command(sys.argv[1:] if arguments is None else list(arguments))
    kind, module, function = _COMMANDS[command]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample answer may hold characters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(), allocating(), writing("a file"):
            warnings.showwarning = lambda message, *_, **__: logger.warning(f"Warning: {message}")
            parsed = parse_settings(command, kind, flags)
            from qtrain.checkpoints.hub import pinned_revisions

            with pinned_revisions():
                getattr(importlib.import_module(module), function)(parsed)
    except BrokenPipeError:  # as after `qtrain data | head`
        sys.stdout = None
        sys.exit(_BROKEN_PIPE if command == "train" else 0)  # that run is not finished
    except KeyboardInterrupt:
        print(f"qtrain {command}: interrupted{_HOW_TO_CONTINUE.get(command, '')}", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except (QtrainError, OSError) as error:
        sys.exit(f"qtrain {command}: error: {error}")
    finally:
        logger.removeHandler(handler)


def _choose_command(arguments: list[str]) -> tuple[str, list[str]]:
    summaries = "\n".join(f"  {name:14}{kind.__doc__}" for name, (kind, _, _) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="qtrain", epilog=f"commands:\n{summaries}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=_COMMANDS, help="each has its own --help")
    return parser.parse_args(arguments[:1]).command, arguments[1:]
