"""Merges an adapter into a GGUF file, a tensor at a time. Importing this imports the `gguf` package."""

import copy
import logging
import tempfile
from functools import partial
from pathlib import Path

import torch
from gguf import GGML_QUANT_VERSION, LlamaFileType
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.gguf_contents import GgufContents
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, Field, GgufFile, GgufTensor
from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD, to_file
from qtrain.checkpoints.gguf_tokenizer import read_gguf_generation_config
from qtrain.checkpoints.record import stop_tokens_of
from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.checkpoints.text_model import decoder_path
from qtrain.errors import QtrainError, located
from qtrain.export.experts import AdaptedExperts
from qtrain.export.gguf_recode import MergedTensor, calibration_windows, is_large_change, recode_tensors
from qtrain.export.gguf_tools import CALIBRATOR, QUANTIZER, is_installed, requantize
from qtrain.export.gguf_writing import ENCODED_TYPES, field, write_file
from qtrain.export.merge import fill_merged
from qtrain.layers.packed import Packed

logger = logging.getLogger(__name__)

_UNCALIBRATED = {*FLOAT_TYPES, "Q8_0"}  # llama.cpp rounds these in one way only
_NEVER_ROUNDED = (".ffn_gate_inp", ".ssm_conv1d.")


@torch.no_grad()
def write_merged(
    base: PreTrainedModel,
    pattern: GgufContents,
    path: Path,
    kind: str | None,
    calibration_text: str | None,
    chat_template: str | dict[str, str] | None,
    seed: int,
) -> None:
    """`pattern` is the base's own file, or an outline of one."""
    file, merged = pattern.file, _merged_tensors(base, pattern)
    fields = _fields(file.fields, kind, chat_template) | _stop_fields(base, file)

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        rounded = {}
        if kind and (tool := _choose_tool(kind, calibration_text)):
            write_file(draft := Path(scratch, "merged.gguf"), fields, file.tensors | _unrounded(merged))
            rounded = GgufFile.open([requantize(draft, kind, calibration_text if tool == CALIBRATOR else None)]).tensors

        tensors, to_recode = dict(file.tensors), {}
        for name, tensor in merged.items():
            with located(name):
                new = None if tensor.keeps_type else rounded.get(name)
                if new := _choose_tensor(tensor, new or _from_package(tensor, kind)):
                    tensors[name] = new
                else:
                    to_recode[name] = tensor
        if to_recode:
            tensors |= recode_tensors(base, to_recode, calibration_windows(file, calibration_text), seed)
        write_file(path, fields, tensors)


def _merged_tensors(model: PreTrainedModel, pattern: GgufContents) -> dict[str, MergedTensor]:
    skeleton = build_skeleton(copy.deepcopy(pattern.config), torch.float32)
    inner, outer = f"{decoder_path(skeleton)}.", f"{decoder_path(model)}."

    def in_model(name: str) -> str:
        """The file's model is the text model alone, which `model` may wrap."""
        return outer + name.removeprefix(inner) if name.startswith(inner) else name

    def merged(name: str, key: str) -> MergedTensor:
        path, _, attribute = name.rpartition(".")
        original, layer = pattern.file.tensors[key], model.get_submodule(in_model(path))
        is_untouched = isinstance(layer, Packed) and original.kind not in FLOAT_TYPES
        has_trained_rows = isinstance(layer, TrainableTokensWrapper)
        keeps_type = len(original.shape) < 2 or any(role in key for role in _NEVER_ROUNDED)
        read = partial(values, path, attribute, key)
        return MergedTensor(in_model(path), original, read, is_untouched, has_trained_rows, keeps_type)

    def values(path: str, attribute: str, key: str) -> Tensor:
        fill_merged([(in_model(path), layer := copy.deepcopy(skeleton.get_submodule(path)))], model, torch.float32)
        return to_file(key, getattr(layer, attribute).detach(), pattern.config).view(pattern.file.tensors[key].shape)

    tensors = {key: merged(name, key) for name, key in pattern.stored_names(skeleton).items()}
    if HEAD not in tensors:  # training the head or the embedding parts them
        head, embedding = merged("lm_head.weight", EMBEDDING), tensors[EMBEDDING]
        if not (head.is_untouched and embedding.is_untouched) and not torch.equal(head.values(), embedding.values()):
            if pattern.config.model_type == "gemma2":
                raise QtrainError("this model's head differs from its embedding, but llama.cpp ties Gemma 2's")
            tensors[HEAD] = head
    stacks = {in_model(name): keys for name, keys in pattern.stored_stacks(skeleton).items()}
    return tensors | _merged_stacks(model, pattern.file, stacks)


def _merged_stacks(model: PreTrainedModel, file: GgufFile, stored: dict[str, list[str]]) -> dict[str, MergedTensor]:
    experts, tensors = AdaptedExperts.all_in(model), {}

    def values(path: str, projection: str, part: int, parts: int) -> Tensor:
        return experts[path].merged(projection).chunk(parts, dim=1)[part]

    for name, keys in stored.items():
        path, _, projection = name.rpartition(".")
        with located(path):
            is_untouched = not experts[path].factors(projection) and file.tensors[keys[0]].kind not in FLOAT_TYPES
        for part, key in enumerate(keys):
            read = partial(values, path, projection, part, len(keys))
            tensors[key] = MergedTensor(path, file.tensors[key], read, is_untouched)
    return tensors


def _kind_for(tensor: MergedTensor, kind: str | None) -> str:
    return kind if kind and not tensor.keeps_type else tensor.original.kind


def _unrounded(merged: dict[str, MergedTensor]) -> dict[str, GgufTensor]:
    return {
        name: tensor.original if tensor.is_untouched else tensor.encoded(_kind_for(tensor, "F16"))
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


def _from_package(tensor: MergedTensor, kind: str | None) -> GgufTensor | None:
    return tensor.encoded(own) if (own := _kind_for(tensor, kind)) in ENCODED_TYPES else None


def _choose_tensor(tensor: MergedTensor, new: GgufTensor | None) -> GgufTensor | None:
    """Between the original and one that was rounded afresh, if there is one. None for new codes on the old grid."""
    if new and new.kind in FLOAT_TYPES:
        return new
    if tensor.has_trained_rows:  # their old scales may be zero, and fewer bits would hardly tell such tokens apart
        return tensor.encoded("Q8_0")
    if tensor.is_untouched:  # rounding it again only loses, unless it gets smaller
        return new if new and new.size < tensor.original.size else tensor.original
    return new if new and (new.kind != tensor.original.kind or is_large_change(tensor)) else None


def _fields(original: dict[str, Field], kind: str | None, template: str | dict[str, str] | None) -> dict[str, Field]:
    fields = dict(original)
    if kind:
        fields["general.file_type"] = field(LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"].value)
        fields["general.quantization_version"] = field(GGML_QUANT_VERSION)
    if template:
        fields = {key: own for key, own in fields.items() if not key.startswith("tokenizer.chat_template")}
        named = dict(template) if isinstance(template, dict) else {"default": template}
        if default := named.pop("default", None):
            fields["tokenizer.chat_template"] = field(default)
        fields |= {f"tokenizer.chat_template.{name}": field(text) for name, text in named.items()}
        fields["tokenizer.chat_templates"] = field(list(named))
    return fields


def _stop_fields(base: PreTrainedModel, file: GgufFile) -> dict[str, Field]:
    """llama.cpp has two places for stop tokens besides the end token."""
    known = read_gguf_generation_config(file).eos_token_id or []
    new = [token for token in stop_tokens_of(base) if token not in known]
    free = [key for role in ("eot", "eom") if (key := f"tokenizer.ggml.{role}_token_id") not in file]
    if len(new) > len(free):
        raise QtrainError(f"the tuned model stops at the token {new[-1]}, which a GGUF file has no place left to say")
    return dict(zip(free, map(field, new), strict=False))
