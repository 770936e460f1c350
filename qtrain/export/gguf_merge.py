"""Merges an adapter into its GGUF base, a tensor at a time. Importing this imports the `gguf` package.

Rounding to the type that a tensor had gives nearly its old scales and then its old codes, which erases a small update.
So such a tensor keeps its scales and has its codes chosen again. Only a change of type needs an encoder.
"""

import copy
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_VERSION, GGUFValueType, LlamaFileType
from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.gguf import GgufCheckpoint
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, Field, GgufFile, GgufTensor
from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD, to_file_order
from qtrain.checkpoints.load import default_device
from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.errors import QtrainError, located
from qtrain.export.gguf_calibration import damped_hessians
from qtrain.export.gguf_grid import GgufGrid
from qtrain.export.gguf_tools import CALIBRATOR, QUANTIZER, WINDOW, is_installed, requantize
from qtrain.export.gguf_writing import ENCODED_TYPES, encoded, scalar, write_file
from qtrain.export.merge import fill_merged
from qtrain.layers.packed import Packed
from qtrain.quantize.recode import round_at_random, round_for_inputs

logger = logging.getLogger(__name__)

_UNCALIBRATED = {*FLOAT_TYPES, "Q8_0"}  # llama.cpp rounds these in one way only
_LARGE_CHANGE = 0.6  # in steps of the grid: twice the error of rounding, which then cannot erase it
_LEAST_SHARE, _OVERSHOOT = 0.25, 0.75  # on SmolLM2, a power of 0.5 gives 0.9 of the update and a power of 1 gives 1.1


class _Merged(NamedTuple):
    module: str
    original: GgufTensor
    values: Callable[[], Tensor]  # in float32, with the rows in the file's order
    is_untouched: bool  # quantized and with no adapter, so that the original's bytes are exact

    def encoded(self, kind: str) -> GgufTensor:
        return encoded(kind, self.original.shape, self.values)


@torch.no_grad()
def write_merged(
    base: PreTrainedModel,
    source: str,
    path: Path,
    kind: str | None,
    calibration_text: str | None,
    chat_template: str | dict[str, str] | None,
    seed: int,
) -> None:
    with located(source):
        checkpoint = GgufCheckpoint(source)
        merged = _merged_tensors(base, checkpoint)
    fields = _fields(checkpoint.file.fields, kind, chat_template)

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        rounded = {}
        if kind and (tool := _choose_tool(kind, calibration_text)):
            write_file(draft := Path(scratch, "merged.gguf"), fields, checkpoint.file.tensors | _unrounded(merged))
            rounded = GgufFile.open([requantize(draft, kind, calibration_text if tool == CALIBRATOR else None)]).tensors

        tensors, to_recode = dict(checkpoint.file.tensors), {}
        for name, tensor in merged.items():
            with located(name):
                new = rounded.get(name) if len(tensor.original.shape) == 2 else None
                if new := _choose_tensor(tensor, new or _from_package(tensor, kind)):
                    tensors[name] = new
                else:
                    to_recode[name] = tensor
        if to_recode:
            tensors |= _recode(base, to_recode, _windows(checkpoint, calibration_text), seed)
        write_file(path, fields, tensors)


def _merged_tensors(model: PreTrainedModel, checkpoint: GgufCheckpoint) -> dict[str, _Merged]:
    skeleton = build_skeleton(copy.deepcopy(checkpoint.config), torch.float32)

    def merged(name: str, key: str) -> _Merged:
        path, _, attribute = name.rpartition(".")
        original = checkpoint.file.tensors[key]
        is_untouched = isinstance(model.get_submodule(path), Packed) and original.kind not in FLOAT_TYPES
        return _Merged(path, original, partial(values, path, attribute, key), is_untouched)

    def values(path: str, attribute: str, key: str) -> Tensor:
        fill_merged([(path, layer := copy.deepcopy(skeleton.get_submodule(path)))], model, torch.float32)
        return to_file_order(key, getattr(layer, attribute).detach(), model.config)

    tensors = {key: merged(name, key) for name, key in checkpoint.stored_names(skeleton).items()}
    if HEAD not in tensors:  # training the head or the embedding parts them
        head, embedding = merged("lm_head.weight", EMBEDDING), tensors[EMBEDDING]
        if not (head.is_untouched and embedding.is_untouched) and not torch.equal(head.values(), embedding.values()):
            tensors[HEAD] = head
    return tensors


def _kind_for(original: GgufTensor, kind: str | None) -> str:
    return kind if kind and len(original.shape) == 2 else original.kind  # norms and biases stay as they are


def _unrounded(merged: dict[str, _Merged]) -> dict[str, GgufTensor]:
    return {
        name: tensor.original if tensor.is_untouched else tensor.encoded(_kind_for(tensor.original, "F16"))
        for name, tensor in merged.items()
    }


def _choose_tool(kind: str, calibration_text: str | None) -> str | None:
    """The last of llama.cpp's programs that is needed. None if the `gguf` package does as well."""
    if kind not in ENCODED_TYPES and not is_installed(QUANTIZER):
        raise QtrainError(
            f"only llama.cpp's {QUANTIZER} can write {kind}, and it is not on the PATH. Install llama.cpp, or leave "
            f"out --gguf_type to keep the base's types, or choose from {', '.join(ENCODED_TYPES)}"
        )
    if calibration_text and kind in _UNCALIBRATED:
        logger.info(f"A change of type to {kind} takes no calibration.")
    elif calibration_text and (missing := [tool for tool in (QUANTIZER, CALIBRATOR) if not is_installed(tool)]):
        logger.warning(f"Changing types without calibration, since llama.cpp's {missing[0]} is not on the PATH.")
    elif calibration_text:
        return CALIBRATOR
    return None if kind in ENCODED_TYPES else QUANTIZER


def _from_package(tensor: _Merged, kind: str | None) -> GgufTensor | None:
    return tensor.encoded(own) if (own := _kind_for(tensor.original, kind)) in ENCODED_TYPES else None


def _choose_tensor(tensor: _Merged, new: GgufTensor | None) -> GgufTensor | None:
    """Between the original and one that was rounded afresh, if there is one. None for new codes on the old grid."""
    if new and new.kind in FLOAT_TYPES:
        return new
    if tensor.is_untouched:  # rounding it again only loses, unless it gets smaller
        return new if new and new.size < tensor.original.size else tensor.original
    return new if new and (new.kind != tensor.original.kind or _is_large_change(tensor)) else None


def _is_large_change(tensor: _Merged) -> bool:
    grid, targets = _aim(tensor)
    return bool((targets - grid.values(grid.codes)).norm() > _LARGE_CHANGE * grid.spacing(grid.codes).norm())


def _aim(tensor: _Merged) -> tuple[GgufGrid, Tensor]:
    device = default_device()
    return GgufGrid(tensor.original.kind, tensor.original.rows().to(device)), tensor.values().to(device)[..., None]


def _recode(
    base: PreTrainedModel, tensors: dict[str, _Merged], windows: Tensor | None, seed: int
) -> dict[str, GgufTensor]:
    names, device = {tensor.module: name for name, tensor in tensors.items()}, default_device()
    random, recoded = torch.Generator(device).manual_seed(seed), {}

    def recode(name: str, hessian: Tensor | None) -> None:
        grid, targets = _aim(tensors[name])
        codes = round_at_random(grid, targets, random) if hessian is None else _round_in_full(grid, targets, hessian)
        recoded[name] = tensors[name].original._replace(read=grid.rows(codes).cpu().numpy().ravel)

    if windows is not None:
        for module, hessian in damped_hessians(base, names, windows, device):
            with located(names[module]):
                recode(names[module], hessian)
    for name in [name for name in tensors if name not in recoded]:  # with text, only the embedding and the head
        recode(name, None)
    return recoded


def _round_in_full(grid: GgufGrid, targets: Tensor, hessian: Tensor) -> Tensor:
    """The codes of least error leave out much of a small update, which costs more than noise. So aim past it."""
    present = grid.values(grid.codes)
    change, made = targets - present, grid.values(round_for_inputs(grid, targets, hessian)) - present
    pull = change.flatten(1) @ hessian
    share = ((pull * made.flatten(1)).sum() / (pull * change.flatten(1)).sum()).nan_to_num(1).clamp(_LEAST_SHARE, 1)
    return round_for_inputs(grid, present + change / share**_OVERSHOOT, hessian)


def _windows(checkpoint: GgufCheckpoint, text: str | None) -> Tensor | None:
    if not text:
        logger.warning("Rounding stochastically, which adds noise. To calibrate, pass the training data as --data.")
        return None
    ids = torch.tensor(checkpoint.tokenizer().encode(text, add_special_tokens=False))
    length = min(WINDOW, len(ids))
    windows = ids[: len(ids) // length * length].view(-1, length)
    if windows.numel() < (inputs := checkpoint.config.intermediate_size):
        raise QtrainError(
            f"a layer has {inputs} inputs, which {windows.numel()} tokens of calibration cannot all measure; "
            "give more text, raise windows or max_length, or leave out data"
        )
    return windows


def _fields(original: dict[str, Field], kind: str | None, template: str | dict[str, str] | None) -> dict[str, Field]:
    fields = dict(original)
    if kind:
        fields["general.file_type"] = scalar(LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"].value)
        fields["general.quantization_version"] = scalar(GGML_QUANT_VERSION)
    if template:
        fields = {key: field for key, field in fields.items() if not key.startswith("tokenizer.chat_template")}
        named = dict(template) if isinstance(template, dict) else {"default": template}
        if default := named.pop("default", None):
            fields["tokenizer.chat_template"] = scalar(default)
        fields |= {f"tokenizer.chat_template.{name}": scalar(text) for name, text in named.items()}
        fields["tokenizer.chat_templates"] = Field(list(named), [GGUFValueType.ARRAY, GGUFValueType.STRING])
    return fields
