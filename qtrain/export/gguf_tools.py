"""Runs llama.cpp's programs, which alone can encode K-quants and round with calibration."""

import logging
import math
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD
from qtrain.errors import QtrainError

logger = logging.getLogger(__name__)

QUANTIZER, CALIBRATOR = "llama-quantize", "llama-imatrix"

_OWN_FLAGS = {EMBEDDING: "--token-embedding-type", HEAD: "--output-tensor-type"}
_WINDOW = 256  # tokens


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def requantize(model: Path, recipe: str, kinds: Mapping[str, str], calibration_text: str | None) -> Path:
    """`kinds` overrides the recipe for the tensors that it names. Every file is written beside `model`."""
    options: list[str | Path] = ["--allow-requantize"]
    if calibration_text:
        options += ["--imatrix", _importance(model, calibration_text)]
    for name, kind in kinds.items():
        options += [_OWN_FLAGS[name], kind] if name in _OWN_FLAGS else ["--tensor-type", f"^{re.escape(name)}$={kind}"]
    logger.info(f"Rounding with {QUANTIZER}.")
    _run(QUANTIZER, *options, model, result := model.with_name("rounded.gguf"), recipe)
    return result


def _importance(model: Path, text: str) -> Path:
    text_file, result = model.with_name("calibration.txt"), model.with_name("importance.gguf")
    copies = math.ceil(2 * _WINDOW / max(len(text.split()), 1))  # it fails on less than two windows
    text_file.write_bytes("\n".join([text] * copies).encode())
    logger.info(f"Measuring which inputs matter with {CALIBRATOR}.")
    options = ["--ctx-size", str(_WINDOW), "--no-ppl", "--parse-special", "--no-escape"]
    _run(CALIBRATOR, "--model", model, "--file", text_file, "--output", result, *options)
    return result


def _run(program: str, *arguments: str | Path) -> None:
    done = subprocess.run([program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        ending = "\n".join(done.stdout.decode(errors="replace").strip().splitlines()[-4:])
        raise QtrainError(f"{program} failed with status {done.returncode}. Its last words:\n{ending}")
