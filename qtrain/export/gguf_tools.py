"""Runs llama.cpp's programs, which alone can find the scales of K-quants, or find any with calibration."""

import logging
import math
import shutil
import subprocess
from pathlib import Path

from qtrain.errors import QtrainError

logger = logging.getLogger(__name__)

QUANTIZER, CALIBRATOR = "llama-quantize", "llama-imatrix"
WINDOW = 256  # tokens of calibration text


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def requantize(model: Path, recipe: str, calibration_text: str | None) -> Path:
    """Every file is written beside `model`."""
    options: list[str | Path] = ["--allow-requantize"]
    if calibration_text:
        options += ["--imatrix", _importance(model, calibration_text)]
    logger.info(f"Rounding with {QUANTIZER}.")
    _run(QUANTIZER, *options, model, result := model.with_name("rounded.gguf"), recipe)
    return result


def _importance(model: Path, text: str) -> Path:
    text_file, result = model.with_name("calibration.txt"), model.with_name("importance.gguf")
    copies = math.ceil(2 * WINDOW / max(len(text.split()), 1))  # it fails on less than two windows
    text_file.write_bytes("\n".join([text] * copies).encode())
    logger.info(f"Measuring which inputs matter with {CALIBRATOR}.")
    options = ["--ctx-size", str(WINDOW), "--no-ppl", "--parse-special", "--no-escape"]
    _run(CALIBRATOR, "--model", model, "--file", text_file, "--output", result, *options)
    return result


def _run(program: str, *arguments: str | Path) -> None:
    done = subprocess.run([program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        ending = "\n".join(done.stdout.decode(errors="replace").strip().splitlines()[-4:])
        raise QtrainError(f"{program} failed with status {done.returncode}. Its last words:\n{ending}")
