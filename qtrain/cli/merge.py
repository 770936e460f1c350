"""What `qtrain merge` does: writes the merged model in some format, and measures what its rounding lost."""

import json
import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from qtrain.checkpoints.experts import expert_weights
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.folder_tokenizer import save_tokenizer
from qtrain.checkpoints.gguf_layout import architecture_of
from qtrain.checkpoints.gguf_source import is_gguf
from qtrain.checkpoints.load import DTYPES, default_device
from qtrain.checkpoints.rounding import parse_rounding
from qtrain.checkpoints.skeleton import build_skeleton, require_known_ids
from qtrain.cli.merge_report import choose_text, measure
from qtrain.data.encoding import Encoder, Example
from qtrain.durable import staged, write_json
from qtrain.errors import QtrainError
from qtrain.export.dense_format import write_dense
from qtrain.export.gguf_lora import write_gguf_lora
from qtrain.export.gguf_model import write_gguf_model
from qtrain.export.merge import merge_but_experts, supplying
from qtrain.export.modelfile import write_modelfile
from qtrain.export.source_format import write_source_format
from qtrain.export.vllm_lora import write_vllm_lora
from qtrain.model_parts import language_model_of
from qtrain.quantize.vllm_rules import refusal
from qtrain.settings import MergeSettings
from qtrain.training import inputs
from qtrain.training.inference import stop_tokens
from qtrain.training.origins import Origin
from qtrain.training.output import run_folder
from qtrain.training.tokenizer import load_tokenizer, read_tokenizer

logger = logging.getLogger(__name__)

_LARGEST_ROUNDING_ERROR = 0.2  # relative; running in bfloat16 costs a few hundredths
_PROBE = "A merged model should give the same logits as its base with the adapter. This sentence checks it."
_GGUF_MODEL, _GGUF_LORA = "model.gguf", "adapter.gguf"


@torch.no_grad()
def merge_adapter(settings: MergeSettings) -> None:
    folder = Path(settings.output_dir).expanduser()
    run_folder.require_replaceable(folder)
    is_rounding_named = settings.quantize != "auto"
    settings = _resolve_format(inputs.resolve(settings))
    tokenizer, origin = load_tokenizer(settings), Origin.of(settings.adapter) if settings.adapter else None
    is_raw = bool(origin and origin.record and origin.record.layout == "raw")
    if is_raw:
        logger.info("The adapter was trained without a chat template, so ask the merged model with --raw.")
    onto, choice = settings, ""
    if origin and not is_rounding_named and settings.format in ("dense", "gguf"):
        onto, choice = _choose_weights(settings, origin)

    if settings.format == "dense":
        _write_dense(onto, tokenizer, folder)
        if choice:
            print(choice)
    elif settings.format == "gguf-lora":
        with staged(folder) as staging:
            write_gguf_lora(inputs.load_adapted(settings, "float32", "cpu"), staging / _GGUF_LORA)
        print(f"Wrote {folder / _GGUF_LORA}")
    elif settings.format == "vllm-lora":
        with staged(folder) as staging:
            write_vllm_lora(inputs.load_adapted(settings, "float32", "cpu"), staging)
            if origin and origin.record:
                origin.record.write(staging)
            save_tokenizer(tokenizer, staging)
        print(f"Wrote {folder}")
    else:
        calibration, held_out = choose_text(settings, Encoder(tokenizer, settings.template_date), origin)
        if choice:
            logger.info(choice)
        try:
            _write_quantized(settings, onto, tokenizer, not is_raw, calibration, held_out, folder)
        except torch.OutOfMemoryError as error:
            raise QtrainError(
                "the GPU has no room to merge this model, so nothing was written. Free it, or hide it with "
                "CUDA_VISIBLE_DEVICES= to work on the CPU"
            ) from error


def _resolve_format(settings: MergeSettings) -> MergeSettings:
    assert settings.model is not None
    if settings.format == "source" and is_gguf(settings.model):
        settings = replace(settings, format="gguf")
    elif settings.format == "source" and not _is_quantized(settings):
        logger.info("The base is dense, so the merged model is too.")
        settings = replace(settings, format="dense")
    used = {"source": ("data", "eval_data"), "gguf": ("data", "eval_data", "gguf_type")}.get(settings.format, ())
    for name in ("data", "eval_data", "gguf_type"):
        if getattr(settings, name) and name not in used:
            raise QtrainError(f"{name} is set, but the format {settings.format} has no use for it")
    if settings.layout != "auto" and (settings.format != "source" or inputs.checkpoint_of(settings).is_quantized):
        raise QtrainError("layout is set, but only the format source of a base that is rounded at load has a choice")
    if settings.format in ("gguf", "gguf-lora"):
        architecture_of(inputs.checkpoint_of(settings).config)  # refuses a family before its weights are loaded
    return settings


def _is_quantized(settings: MergeSettings) -> bool:
    return inputs.checkpoint_of(settings).is_quantized or parse_rounding(settings.quantize) is not None


def _has_dense_experts(settings: MergeSettings) -> bool:
    config = inputs.checkpoint_of(settings).config
    return not _is_quantized(settings) and bool(expert_weights(build_skeleton(config, torch.float32)))


def _narrowest_exact_dtype(settings: MergeSettings) -> str:
    """LoRA's factors stay in float32 over any base, but other trained weights would be rounded to the base's dtype."""
    config = Origin.of(settings.adapter).config if settings.adapter else None
    trains_more = any(getattr(config, name, None) for name in ("modules_to_save", "trainable_token_indices"))
    if trains_more or getattr(config, "bias", "none") != "none" or is_gguf(str(settings.model)):
        return "float32"
    stored = inputs.checkpoint_of(settings).config.dtype
    if stored not in DTYPES.values() or _is_quantized(settings):
        return "float32"
    return str(stored).removeprefix("torch.")


def _choose_weights(settings: MergeSettings, origin: Origin) -> tuple[MergeSettings, str]:
    """For a base that was rounded at load. Returns the choice in words too, which name the other.

    A run does better on the original weights (docs/adapters.md). An adapter from Python merges as `qtrain.merge` does.
    """
    if parse_rounding(rounding := settings.quantize) is None:
        return settings, ""
    if origin.run:
        trained = f"--quantize {shlex.quote(rounding)} gives the very model that was trained, on the rounded ones"
        return replace(settings, quantize="none"), f"Merged onto the base's original weights; {trained}."
    original = "--quantize none merges onto the original ones, which often gives a better model"
    return settings, f"Merged onto the rounded weights that the adapter was trained on; {original}."


def _write_dense(settings: MergeSettings, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    checkpoint = inputs.checkpoint_of(settings)
    stored = checkpoint.config.dtype
    dtype = DTYPES.get(settings.dtype, stored if stored in DTYPES.values() else torch.float32)

    # On the CPU, since the dense model of a base that just fits a GPU does not. In float32, so as to round once.
    # Dense experts would take twice the memory so, and lose nothing in their own dtype.
    name = str(dtype).removeprefix("torch.")
    loaded = _narrowest_exact_dtype(settings) if dtype == stored and _has_dense_experts(settings) else "float32"
    model = inputs.load_adapted(settings, loaded, "cpu")
    probe = tokenizer(_PROBE, return_tensors="pt")["input_ids"]
    require_known_ids(model, probe.max())
    dense, stacks = merge_but_experts(model, dtype)
    expected = model(input_ids=probe).logits.float()
    with supplying(dense, stacks):
        difference = dense(input_ids=probe).logits - expected
    gap = difference.abs().max()
    if not difference.norm() < _LARGEST_ROUNDING_ERROR * expected.norm():
        raise QtrainError(f"the merged logits are off by up to {gap:.2g}, so nothing was written; try --dtype float32")
    dense.generation_config.eos_token_id = stop_tokens(dense, tokenizer)

    with staged(folder) as staging:
        write_dense(dense, stacks, checkpoint, staging)
        _write_tokenizer(tokenizer, staging)
    print(f"Wrote {folder} in {name}. Largest logit gap to the unmerged model in {loaded}: {gap:.2g}")


def _write_quantized(
    settings: MergeSettings,
    onto: MergeSettings,
    tokenizer: PreTrainedTokenizerBase,
    as_chat: bool,
    calibration: Tensor | None,
    held_out: Sequence[Example],
    folder: Path,
) -> None:
    """`onto` names the weights to merge onto. The report is against those that were trained on."""
    result, why_not_vllm = _GGUF_MODEL if settings.format == "gguf" else "", None
    with staged(folder) as staging:
        if settings.format == "gguf":
            _write_gguf(onto, tokenizer, as_chat, calibration, staging / result)
        else:
            why_not_vllm = _write_source(onto, tokenizer, calibration, staging)
        written = replace(settings, model=str(staging / result), quantize="none", adapter=None)
        report = measure(settings, written, held_out)
    logger.info(f"Wrote {folder / result}.")
    print(json.dumps(report), flush=True)
    if why_not_vllm:
        logger.warning(f"{refusal(why_not_vllm)} To serve it there, use --format dense.")


def _write_gguf(
    settings: MergeSettings, tokenizer: PreTrainedTokenizerBase, as_chat: bool, calibration: Tensor | None, path: Path
) -> None:
    assert settings.model is not None
    text = None if calibration is None else tokenizer.decode(calibration.flatten().tolist())
    model = inputs.load_adapted(settings, _narrowest_exact_dtype(settings), "cpu")
    generation = language_model_of(model).generation_config
    generation.eos_token_id = stop_tokens(model, tokenizer)
    write_gguf_model(model, settings.model, path, settings.gguf_type, text, tokenizer, as_chat, settings.seed)
    today = date.fromisoformat(settings.template_date) if settings.template_date else date.today()
    write_modelfile(path, read_tokenizer(str(path)), generation, as_chat, today)


def _write_source(
    settings: MergeSettings, tokenizer: PreTrainedTokenizerBase, calibration: Tensor | None, folder: Path
) -> str | None:
    """Return why vLLM will not load it, or None."""
    assert settings.model is not None
    if calibration is None and settings.adapter:
        logger.warning("Rounding stochastically, which adds noise. To calibrate, pass the training data as --data.")
    model = inputs.load_adapted(settings, "float32", on_host=True)
    stops, as_gptq = stop_tokens(model, tokenizer), settings.layout == "gptq"
    reason = write_source_format(model, settings.model, folder, calibration, default_device(), settings.seed, as_gptq)

    generation = language_model_of(model).generation_config
    fields = Folder(folder).read_json("generation_config.json") or generation.to_diff_dict()
    write_json(folder / "generation_config.json", fields | {"eos_token_id": stops})
    _write_tokenizer(tokenizer, folder)
    return reason


def _write_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """A processor has a chat template of its own, which would overrule the run's."""
    save_tokenizer(tokenizer, folder)
    for name in ("chat_template.json", "processor_config.json"):
        if "chat_template" in (fields := Folder(folder).read_json(name) or {}) and tokenizer.chat_template:
            write_json(folder / name, fields | {"chat_template": tokenizer.chat_template})
