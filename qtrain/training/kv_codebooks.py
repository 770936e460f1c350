"""Calibrates KV codebooks on a user's examples: for `qtrain calibrate-kv`, and at the end of a run with `kv_bits`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.data.encoding import Example
from qtrain.data.examples import end_to_end
from qtrain.engine.engine import engine_of
from qtrain.errors import QtrainError, located
from qtrain.kv import calibration
from qtrain.kv.codebooks import Codebooks
from qtrain.settings import CalibrateKvSettings, TrainSettings
from qtrain.training import inputs
from qtrain.training.output.publishing import publish
from qtrain.training.output.run_folder import CODEBOOK_FILE

logger = logging.getLogger(__name__)

_LONGEST_WINDOW = 1024  # each takes a backward pass that keeps every activation


def check_run(adapted: nn.Module, examples: Sequence[Example], settings: TrainSettings) -> None:
    """Before training, so that a run does not end in a fault that could have been named at its start."""
    with located("kv_bits"):
        own = _settings_after(Path(), settings)
        calibration.check_model(adapted, own.bits)
        windows = windows_of(examples, own)
        engine = engine_of(adapted)
        if not (engine and engine.is_llama):  # those are known, and a sharded base is still on the host
            calibration.check_rotation(adapted, windows[0][:1])


def calibrate_run(folder: Path, examples: Sequence[Example], settings: TrainSettings) -> None:
    with located(f"the adapter is saved, but {CODEBOOK_FILE} is not"):
        own = _settings_after(folder, settings)
        publish(folder, {CODEBOOK_FILE: calibrate(windows_of(examples, own), own).to_bytes()})


def _settings_after(folder: Path, settings: TrainSettings) -> CalibrateKvSettings:
    names = ("model", "quantize", "dtype", "data", "seed", "backend")
    shared = {name: getattr(settings, name) for name in names}
    shared["max_length"] = inputs.row_length(settings)
    assert settings.kv_bits is not None
    return CalibrateKvSettings(adapter=str(folder), output=str(folder / CODEBOOK_FILE), bits=settings.kv_bits, **shared)


def windows_of(examples: Sequence[Example], settings: CalibrateKvSettings) -> Sequence[Tensor]:
    assert settings.max_length is not None
    windows = end_to_end(examples, settings.seed, settings.tokens).split(min(settings.max_length, _LONGEST_WINDOW))
    calibration.check_text(windows)
    return windows


def calibrate(windows: Sequence[Tensor], settings: CalibrateKvSettings) -> Codebooks:
    model, ids = inputs.load_for_inference(settings, settings.backend), torch.cat(list(windows))
    require_known_ids(model, ids.max())
    if len(ids) < settings.tokens:
        logger.warning(f"The data has only {len(ids):,} tokens to calibrate on; codebooks gain from more.")
    try:
        codebooks = calibration.calibrate(model, windows, settings.bits, settings.iterations, settings.seed)
    except torch.OutOfMemoryError as error:
        raise QtrainError(
            "the GPU ran out of memory. Run qtrain calibrate-kv with a lower max_length or tokens, or backend stream"
        ) from error
    logger.info(f"{settings.output}: {settings.bits}-bit codebooks for {codebooks.geometry}, from {len(ids):,} tokens.")
    return codebooks
