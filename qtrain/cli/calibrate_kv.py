"""What `qtrain calibrate-kv` does."""

import os
from pathlib import Path

from qtrain.durable import require_writable_file
from qtrain.errors import QtrainError
from qtrain.settings import CalibrateKvSettings
from qtrain.training import inputs
from qtrain.training.kv_codebooks import calibrate, windows_of
from qtrain.training.output.run_folder import CODEBOOK_FILE, require_writable


def calibrate_kv(settings: CalibrateKvSettings) -> None:
    if (path := Path(settings.output).expanduser()).is_dir() or settings.output.endswith(os.sep):
        raise QtrainError(f"output {settings.output} is a folder; name a file in it, such as {path / CODEBOOK_FILE}")
    if path.exists():
        raise QtrainError(f"output {path} exists; choose another name for the file, or delete it")
    settings = inputs.resolve(settings)
    examples = inputs.load_examples(settings)
    windows = windows_of(examples, settings)
    require_writable(path.parent)
    require_writable_file(path)
    calibrate(windows, settings).save(path)
