"""Writes a merged model in floats, as a folder that differs from its base's only in the weights."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.checkpoint import Checkpoint, FolderCheckpoint
from qtrain.checkpoints.companions import set_everywhere, write_companions
from qtrain.checkpoints.config import QUANTIZATION_KEYS
from qtrain.checkpoints.conversions import convert, converters_of, reverted
from qtrain.checkpoints.skeleton import is_set_aside, tensor_renamer
from qtrain.checkpoints.tensors import Tensors
from qtrain.durable import write_json
from qtrain.errors import QtrainError


def write_dense(dense: PreTrainedModel, base: Checkpoint, destination: Path) -> None:
    """Fill the folder `destination` with all but the tokenizer."""
    tensors = dense.state_dict()
    for tied in dense.all_tied_weights_keys if dense.config.tie_word_embeddings else ():
        del tensors[tied]
    if isinstance(base, FolderCheckpoint):
        tensors = _as_stored(tensors, dense, base)
        write_companions(base.folder, destination, _changed_config(base, dense))
    else:
        write_json(destination / "config.json", _new_config(dense))
    dense.generation_config.save_pretrained(destination)
    save_torch_state_dict(tensors, destination, metadata={"format": "pt"})


def _as_stored(tensors: dict[str, Tensor], dense: PreTrainedModel, base: FolderCheckpoint) -> dict[str, Tensor]:
    """Under the base's names, and with the parts that transformers does without."""
    stored = base.stored_tensors()
    rename, names = tensor_renamer(dense), stored.remaining()
    weights = [f"{name.rpartition('.')[0]}.weight" for name in names]  # as a packed layer's would be named
    stored_names = {rename(name): name for name in (*weights, *names)}
    renamed = Tensors.open(base.weight_files(), rename)
    converted = {name: tensors.pop(name) for name in convert(renamed, dense, converters_of(dense)) & tensors.keys()}
    aside = {name: stored.take(name) for name in names if rename(name) not in tensors and is_set_aside(dense, name)}
    if packed := [name for name, tensor in aside.items() if tensor.itemsize == 1 or tensor.dtype == torch.int32]:
        raise QtrainError(f"{packed[0]} is quantized, in a part that qtrain does not load; merge with --format source")
    own = {stored_names.get(name, name): tensor for name, tensor in tensors.items()}
    return own | reverted(converted, dense) | aside


def _changed_config(base: FolderCheckpoint, dense: PreTrainedModel) -> dict[str, Any]:
    config = base.stored_config()
    for name in QUANTIZATION_KEYS:
        config.pop(name, None)
    if dense.config.tie_word_embeddings != getattr(base.config, "tie_word_embeddings", False):
        set_everywhere(config, "tie_word_embeddings", dense.config.tie_word_embeddings)
    _set_dtype(config, str(dense.dtype).removeprefix("torch."))
    return config


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for name in config.keys() & {"dtype", "torch_dtype"}:
        config[name] = dtype
    for part in config.values():
        if isinstance(part, dict):
            _set_dtype(part, dtype)


def _new_config(dense: PreTrainedModel) -> dict[str, Any]:
    """With RoPE's settings also where readers before transformers 5 look for them."""
    config = dense.config.to_diff_dict() | {"architectures": [type(dense).__name__]}
    rope = config["rope_parameters"]
    if config["model_type"] == "gemma4_text":  # which they do not know
        return config
    if "sliding_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    scaling = dict(rope.get("full_attention", rope))
    config["rope_theta"] = scaling.pop("rope_theta")
    return config | ({} if scaling["rope_type"] == "default" else {"rope_scaling": scaling})
