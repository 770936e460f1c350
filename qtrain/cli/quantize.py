"""What `qtrain quantize` does: turns its settings and its text into a job for `qtrain.quantize`."""

import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qtrain.checkpoints.folder_tokenizer import save_tokenizer
from qtrain.checkpoints.gguf_source import is_gguf
from qtrain.checkpoints.load import default_device, resolve_dtype
from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.data.encoding import Encoder, Example
from qtrain.data.examples import end_to_end
from qtrain.data.store import lengths_of
from qtrain.errors import QtrainError, located
from qtrain.quantize.draft import unfinished_job
from qtrain.quantize.gptq import Gptq
from qtrain.quantize.layout import for_vllm
from qtrain.quantize.pipeline import Job
from qtrain.quantize.quip import Quip
from qtrain.quantize.source import Source
from qtrain.quantize.vllm_rules import refusal, why_not_settings
from qtrain.settings import QuantizeSettings
from qtrain.training import inputs
from qtrain.training.output import run_folder
from qtrain.training.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

_HELD_OUT_SHARE = 8  # of a short text, one window in so many is held out


def quantize(settings: QuantizeSettings) -> None:
    folder = Path(settings.output_dir).expanduser()
    run_folder.require_replaceable(folder)
    settings, device = inputs.resolve(settings), default_device()
    assert settings.model is not None
    with located(settings.model):
        if is_gguf(settings.model):
            raise QtrainError("qtrain quantize does not read GGUF files; give the dense model's folder")
        source = Source(settings.model, resolve_dtype(None if settings.dtype == "auto" else settings.dtype, device))
    tokenizer = load_tokenizer(settings)
    calibration, held_out = _choose_windows(settings, Encoder(tokenizer, settings.template_date))
    require_known_ids(source.model, torch.cat([calibration, held_out]).max())
    logger.info(f"Calibrating on {len(calibration)} windows of {settings.max_length} tokens, on {device}.")

    method, why_not_vllm = _choose_method(settings, source, folder)
    job = Job(source, method, calibration, held_out, device, settings.keep_dense, settings.tune_epochs, settings.seed)
    try:
        report = job.run(folder, partial(save_tokenizer, tokenizer))
    except torch.OutOfMemoryError as error:
        raise QtrainError(
            "the GPU has no room for one block and its Hessians. Free it, or hide it with CUDA_VISIBLE_DEVICES= to "
            "continue on the CPU"
        ) from error
    logger.info(f"Wrote {folder}. Perplexity is over {len(held_out)} windows that calibration did not see.")
    print(json.dumps(report._asdict()), flush=True)
    if why_not_vllm:
        logger.warning(refusal(why_not_vllm))


def _choose_method(settings: QuantizeSettings, source: Source, folder: Path) -> tuple[Gptq | Quip, str | None]:
    """And why vLLM will not load what it writes."""
    if settings.method == "quip":
        quip = Quip(settings.bits, settings.damping)
        return quip, why_not_settings(quip.reader)
    gptq = Gptq(settings.bits, settings.group_size, settings.act_order, settings.symmetric, settings.damping)
    if settings.layout == "auto" and unfinished_job(folder).get("layout") != "gptq":
        return for_vllm(gptq, source, settings.keep_dense)
    if settings.layout == "auto":
        logger.info("The unfinished run began in GPTQ's own layout, and keeps that.")
    return gptq, why_not_settings(gptq.reader)


def _choose_windows(settings: QuantizeSettings, encoder: Encoder) -> tuple[Tensor, Tensor]:
    """Those to calibrate on, and those to measure perplexity on."""
    examples = inputs.load_examples(settings, encoder)
    count = _count_windows(examples, settings, "data", least=1 if settings.eval_data else 2)
    if settings.eval_data:
        others = inputs.load_held_out(settings, encoder)
        measured = min(_count_windows(others, settings, "eval_data", least=1), settings.eval_windows)
        used = min(count, settings.windows)
        windows, held_out = _first_windows(examples, settings, used), _first_windows(others, settings, measured)
    else:
        used = min(settings.windows, count - max(count // _HELD_OUT_SHARE, 1))
        both = _first_windows(examples, settings, min(count, used + settings.eval_windows))
        windows, held_out = both[:used], both[used:]
    if used < settings.windows:
        logger.warning(f"The text leaves {used} windows to calibrate on, fewer than windows={settings.windows}.")
    return windows, held_out


def _count_windows(examples: Sequence[Example], settings: QuantizeSettings, name: str, least: int) -> int:
    length, tokens = settings.max_length, int(lengths_of(examples).sum())
    assert length is not None
    if tokens < least * length:
        raise QtrainError(
            f"{name} has {tokens} tokens, and needs at least {least * length}; give more text, or lower max_length"
        )
    return tokens // length


def _first_windows(examples: Sequence[Example], settings: QuantizeSettings, count: int) -> Tensor:
    """Of the examples end to end, cut to one length."""
    assert settings.max_length is not None
    ids = end_to_end(examples, settings.seed if settings.shuffle else None, count * settings.max_length)
    return ids.view(count, settings.max_length).long()
