"""Starts Accelerate's trackers under the user's project and name, and takes their runs up again."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import filter_trackers

from qtrain.settings import TrainSettings

_IDS: dict[str, Callable[[Any], str]] = {
    "wandb": lambda run: run.id,
    "mlflow": lambda run: run.info.run_id,
    "trackio": lambda run: run.name,
}


def start_trackers(
    accelerator: Accelerator, settings: TrainSettings, folder: Path, earlier: dict[str, str]
) -> dict[str, str]:
    """`earlier` is what this returned before: each tracker's id for its run. Only the first process has any."""
    accelerator.project_configuration.set_directories(str(folder))
    accelerator.log_with = filter_trackers(settings.trackers, str(folder))
    name = settings.run_name or os.environ.get("WANDB_NAME") or folder.resolve().name
    options: dict[str, dict[str, Any]] = {
        "wandb": {"name": name} | ({"id": earlier["wandb"], "resume": "allow"} if "wandb" in earlier else {}),
        "mlflow": {"run_name": name, "run_id": earlier.get("mlflow")},
        "trackio": {"name": earlier.get("trackio", name), "resume": "allow" if "trackio" in earlier else "never"},
        "swanlab": {"experiment_name": name},
    }
    # MLflow refuses another value for a setting, and a resumed run may have some.
    config = None if "mlflow" in earlier else {name: str(value) for name, value in vars(settings).items()}
    accelerator.init_trackers(settings.project or os.environ.get("WANDB_PROJECT") or "qtrain", config, options)
    started = [each for each in accelerator.trackers if each.name in _IDS and accelerator.is_main_process]
    return earlier | {each.name: _IDS[each.name](each.tracker) for each in started}
