"""Writes a merged model in floats, as a folder that differs from its base's only in the weights."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.checkpoint import Checkpoint, FolderCheckpoint
from qtrain.checkpoints.companions import set_everywhere, set_vocabulary, write_companions
from qtrain.checkpoints.config import QUANTIZATION_KEYS
from qtrain.checkpoints.conversions import convert, converters_of, reverted
from qtrain.checkpoints.experts import ExpertWeights, expert_weights, has_expert_layers
from qtrain.checkpoints.skeleton import is_set_aside, tensor_renamer
from qtrain.checkpoints.tensors import Tensors
from qtrain.durable import write_json
from qtrain.errors import QtrainError
from qtrain.export.merge import LateStacks
from qtrain.export.shards import write_shards


def write_dense(dense: PreTrainedModel, stacks: LateStacks, base: Checkpoint, destination: Path) -> None:
    """Fill the folder `destination` with all but the tokenizer. Each of `stacks` is made when its turn comes."""
    tensors = {name: tensor for name, tensor in dense.state_dict().items() if name not in stacks}
    for tied in dense.all_tied_weights_keys if dense.config.tie_word_embeddings else ():
        del tensors[tied]
    if isinstance(base, FolderCheckpoint):
        naming, aside = _naming_of(base, dense), _set_aside(base, dense)
        write_companions(base.folder, destination, _changed_config(base, dense))
    else:
        naming, aside = _Naming(dense, {}, set()), {}
        write_json(destination / "config.json", _new_config(dense))
    dense.generation_config.save_pretrained(destination)
    experts = (naming.of_experts(weights, stacks[weights.name]()) for weights in expert_weights(dense))
    write_shards(itertools.chain([naming.of(tensors) | aside], experts), destination)


class _Naming(NamedTuple):
    """Gives the model's tensors the form and the names that the base has for them."""

    dense: PreTrainedModel
    stored: dict[str, str]  # the base's name for each of the model's
    converted: set[str]  # those that transformers does more to than rename

    def of(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        own = {self.stored.get(name, name): tensor for name, tensor in tensors.items() if name not in self.converted}
        return own | reverted({name: tensors[name] for name in tensors if name in self.converted}, self.dense)

    def of_experts(self, weights: ExpertWeights, stack: Tensor) -> dict[str, Tensor]:
        """Where a quantizer has chosen other names, as transformers saves the family."""
        tensors = {weights.name: stack}
        if weights.name not in self.stored.keys() | self.converted and has_expert_layers(self.dense):
            tensors = {f"{layer}.weight": own for layer, own in weights.by_layer(stack).items()}
        return self.of(tensors) if tensors.keys() <= self.stored.keys() else reverted(tensors, self.dense)


def _naming_of(base: FolderCheckpoint, dense: PreTrainedModel) -> _Naming:
    rename, names = tensor_renamer(dense), base.stored_tensors().remaining()
    weights = [f"{name.rpartition('.')[0]}.weight" for name in names]  # as a packed layer's would be named
    converted = convert(Tensors.open(base.weight_files(), rename), dense, converters_of(dense))
    return _Naming(dense, {rename(name): name for name in (*weights, *names)}, converted)


def _set_aside(base: FolderCheckpoint, dense: PreTrainedModel) -> dict[str, Tensor]:
    """The parts that transformers does without."""
    stored, rename, known = base.stored_tensors(), tensor_renamer(dense), dense.state_dict()
    names = [name for name in stored.remaining() if is_set_aside(dense, name) and rename(name) not in known]
    aside = {name: stored.take(name) for name in names}
    if packed := [name for name, tensor in aside.items() if tensor.itemsize == 1 or tensor.dtype == torch.int32]:
        raise QtrainError(f"{packed[0]} is quantized, in a part that qtrain does not load; merge with --format source")
    return aside


def _changed_config(base: FolderCheckpoint, dense: PreTrainedModel) -> dict[str, Any]:
    config = base.stored_config()
    for name in QUANTIZATION_KEYS:
        config.pop(name, None)
    if dense.config.tie_word_embeddings != getattr(base.config, "tie_word_embeddings", False):
        set_everywhere(config, "tie_word_embeddings", dense.config.tie_word_embeddings)
    set_vocabulary(config, base.config, dense.config)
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
