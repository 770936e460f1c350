"""Merges an adapter into its GGUF base, a tensor at a time. Importing this imports the `gguf` package."""

import copy
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_VERSION, GGUFValueType, LlamaFileType
from torch import Tensor, nn
from transformers import PreTrainedModel

from qtrain.checkpoints.gguf import GgufCheckpoint
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, Field, GgufFile, GgufTensor
from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD, to_file_order
from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.errors import QtrainError, located
from qtrain.export.gguf_tools import CALIBRATOR, QUANTIZER, is_installed, requantize
from qtrain.export.gguf_writing import ENCODED_TYPES, encoded, scalar, write_file
from qtrain.export.merge import fill_merged
from qtrain.fused.optimize import language_model_of
from qtrain.layers.packed import Packed

logger = logging.getLogger(__name__)

_UNCALIBRATED = {*FLOAT_TYPES, "Q8_0"}  # llama.cpp rounds these in one way only


class _Merged(NamedTuple):
    original: GgufTensor
    values: Callable[[], Tensor]  # in float32, with the rows in the file's order
    is_untouched: bool  # quantized and with no adapter, so that the original's bytes are exact

    def encoded(self, kind: str) -> GgufTensor:
        return encoded(kind, self.original.shape, self.values)


@torch.no_grad()
def write_merged(
    model: nn.Module,
    source: str,
    path: Path,
    kind: str | None,
    calibration_text: str | None,
    chat_template: str | dict[str, str] | None,
) -> None:
    with located(source):
        checkpoint = GgufCheckpoint(source)
        merged = _merged_tensors(language_model_of(model), checkpoint)
    fields = _fields(checkpoint.file.fields, kind, chat_template)
    kinds = {name: _kind_for(tensor.original, kind) for name, tensor in merged.items()}
    pending = {name: kinds[name] for name, tensor in merged.items() if kind or not tensor.is_untouched}
    use_tool, calibration_text = _choose_encoder(set(pending.values()), calibration_text)

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        rounded = {}
        if use_tool:
            write_file(draft := Path(scratch, "merged.gguf"), fields, checkpoint.file.tensors | _unrounded(merged))
            own_kinds = {} if kind else {name: own for name, own in kinds.items() if own not in FLOAT_TYPES}
            rounded = GgufFile.open([requantize(draft, kind or "Q8_0", own_kinds, calibration_text)]).tensors

        tensors = checkpoint.file.tensors | {name: tensor.original for name, tensor in merged.items()}
        for name, wanted in pending.items():
            with located(name):
                new = rounded[name] if use_tool and wanted not in FLOAT_TYPES else merged[name].encoded(wanted)
                if kind is None and new.kind != wanted:
                    raise QtrainError(f"{QUANTIZER} wrote {new.kind} in place of {wanted}; install a later llama.cpp")
            # Rounding an untouched tensor again only loses, unless it gets smaller.
            if not merged[name].is_untouched or wanted in FLOAT_TYPES or new.size < tensors[name].size:
                tensors[name] = new
        write_file(path, fields, tensors)


def _merged_tensors(model: PreTrainedModel, checkpoint: GgufCheckpoint) -> dict[str, _Merged]:
    skeleton = build_skeleton(copy.deepcopy(checkpoint.config), torch.float32)

    def merged(name: str, key: str) -> _Merged:
        path, _, attribute = name.rpartition(".")
        original = checkpoint.file.tensors[key]
        is_untouched = isinstance(model.get_submodule(path), Packed) and original.kind not in FLOAT_TYPES
        return _Merged(original, partial(values, path, attribute, key), is_untouched)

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


def _choose_encoder(kinds: set[str], calibration_text: str | None) -> tuple[bool, str | None]:
    """Whether llama.cpp rounds, and on what text. It does where the `gguf` package cannot, or to calibrate."""
    if (beyond := sorted(kinds.difference(ENCODED_TYPES))) and not is_installed(QUANTIZER):
        raise QtrainError(
            f"only llama.cpp's {QUANTIZER} can write {' and '.join(beyond)}, and it is not on the PATH. Install "
            "llama.cpp, or pass --gguf_type Q8_0, or write the adapter alone with --format gguf-lora"
        )
    if calibration_text and kinds <= _UNCALIBRATED:
        logger.info(f"Rounding to {' and '.join(sorted(kinds))} takes no calibration.")
        calibration_text = None
    elif calibration_text and (missing := [tool for tool in (QUANTIZER, CALIBRATOR) if not is_installed(tool)]):
        logger.warning(f"Rounding without calibration, since llama.cpp's {missing[0]} is not on the PATH.")
        calibration_text = None
    return bool(beyond or calibration_text), calibration_text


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
