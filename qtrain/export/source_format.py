"""Writes a base's checkpoint again with its adapters merged. What they leave alone is copied."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qtrain.checkpoints.bare_weights import needed_dense
from qtrain.checkpoints.checkpoint import FolderCheckpoint
from qtrain.checkpoints.companions import set_everywhere, set_vocabulary, write_companions
from qtrain.checkpoints.config import SIDE_FILES, read_config
from qtrain.checkpoints.conversions import convert, converters_of
from qtrain.checkpoints.experts import expert_weights
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.skeleton import router_shapes, tensor_renamer
from qtrain.checkpoints.split_layers import as_stored, join_halves
from qtrain.checkpoints.tensors import Tensors, is_finite, weight_files
from qtrain.durable import write_json
from qtrain.errors import QtrainError
from qtrain.export.merge import mergeable_model, untied_skeleton
from qtrain.export.narrowing import narrowed
from qtrain.export.requantize import Merged, requantize
from qtrain.export.rounded_layout import choose_layout
from qtrain.export.shards import Replacements, copy_shards, index_name
from qtrain.export.source_experts import as_rounded_layers, expert_codes, rounded_experts, rounded_formats
from qtrain.formats.base import Weight, decode_transposed
from qtrain.quantize.vllm_rules import why_not_settings


def write_source_format(
    model: nn.Module,
    source: str,
    destination: Path,
    windows: Tensor | None,
    device: torch.device,
    seed: int = 0,
    as_gptq: bool = False,
) -> str | None:
    """Fill the folder `destination` with all but the tokenizer. Return why vLLM will not load it, or None.

    Args:
        model: a quantized or rounded base, with any adapters, in float32 on the CPU.
        source: what it was loaded from.
        destination: an empty folder.
        windows: token ids to calibrate on, `[windows, length]`. Without them, rounding is stochastic.
        device: where to round.
        seed: for stochastic rounding.
        as_gptq: write a base that was rounded to integers as GPTQ, even if compressed-tensors could hold it.
    """
    base, checkpoint = mergeable_model(model), FolderCheckpoint(Folder(source))
    folder, settings, skeleton = checkpoint.folder, checkpoint.settings, untied_skeleton(base, torch.float32)
    files = {name: content for name in SIDE_FILES if (content := folder.or_cache().read_json(name))}
    config, dtype = checkpoint.stored_config(), str(checkpoint.config.dtype or torch.float32).removeprefix("torch.")
    stem, rename = settings.file_stem if settings else "model", tensor_renamer(skeleton)
    stored = Tensors.open(paths := weight_files(folder, stem), rename)
    experts = expert_weights(skeleton, stored.remaining())
    reason = None
    if settings is None:  # first, since it may refuse
        experts = as_rounded_layers(experts, skeleton, base)
        stored_names = {rename(name): name for name in Tensors.open(paths).remaining()}
        layout = choose_layout(skeleton, rounded_formats(skeleton, base, experts), stored_names, dtype, as_gptq)
        config["quantization_config"], reason = layout.config, layout.why_not_vllm

    merged = requantize(skeleton, base, windows, device, seed)
    join_halves(whole := Tensors.open(paths, rename), merged.packed)
    for name in convert(whole, skeleton, converters_of(skeleton)):
        if name not in merged.dense or not torch.equal(merged.dense.pop(name), whole.peek(name).float()):
            raise QtrainError(f"the base stores {name} in another form than the model has; merge with --format dense")
    _leave_decoded_layers(merged, checkpoint, base)
    for weights in experts:
        if weights.name in merged.dense and not weights.is_stacked:
            layers = weights.by_layer(merged.dense.pop(weights.name))
            merged.dense.update({f"{layer}.weight": value for layer, value in layers.items()})
    replacements = _dense_replacements(merged, stored, _table_names(skeleton))
    for weights in experts:
        if stacks := merged.stacks.pop(weights.name, None):
            replacements |= (
                expert_codes(weights, stacks, settings, stored)
                if settings
                else rounded_experts(weights, stacks[0], layout)
            )
    for module, weight in merged.packed.items():
        if settings is None:
            replacements[f"{module}.weight"] = layout.tensors(weight)
        elif module in merged.changed:
            for name, codes in as_stored(*settings.stored_codes(module, weight, whole), stored).items():
                replacements[name] = {name.rpartition(".")[2]: codes}
    index = copy_shards(paths, rename, replacements, destination)

    if name_of_index := index_name(folder, paths, stem):
        files[name_of_index] = index
    if getattr(checkpoint.config, "tie_word_embeddings", False) and not merged.is_tied:
        set_everywhere(config, "tie_word_embeddings", False)
    set_vocabulary(config, checkpoint.config, base.config)
    write_companions(folder, destination, config)
    for name, content in files.items():
        write_json(destination / name, content)
    return reason or why_not_settings(read_config(Folder(destination))[1])


def _leave_decoded_layers(merged: Merged, checkpoint: FolderCheckpoint, base: PreTrainedModel) -> None:
    """Those that the checkpoint holds packed, and the model needs dense, keep their tensors."""
    if not checkpoint.is_quantized:
        return
    skeleton = untied_skeleton(base, torch.float32)
    if not (needed_dense(base) or router_shapes(skeleton)):
        return
    packed, _ = checkpoint.read(skeleton, torch.device("cpu"))
    for name, weight in packed:
        value = merged.dense.pop(f"{name}.weight", None)
        if value is None or not isinstance(weight, Weight):
            continue
        if not torch.equal(value, decode_transposed([weight], torch.float32).T):
            raise QtrainError(f"{name} was trained, but is quantized in the base; merge with --format dense")


def _dense_replacements(merged: Merged, stored: Tensors, tables: list[str]) -> Replacements:
    replacements = {}
    for name, value in merged.dense.items():
        if name in stored:
            if torch.equal(value, (old := stored.peek(name)).to(value.dtype)):
                continue
        elif name in tables and not merged.is_tied:  # a tied checkpoint holds only one of the two
            old = stored.peek(next(table for table in tables if table in stored))
        else:
            continue
        if not is_finite(new := narrowed(value, old.dtype)):
            raise QtrainError(
                f"{name} holds NaN, or is too large for {old.dtype}, once merged; is the adapter damaged?"
            )
        replacements[name] = {name.rpartition(".")[2]: new}
    return replacements


def _table_names(model: PreTrainedModel) -> list[str]:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return [f"{name}.weight" for name, module in model.named_modules() if module in tables]
