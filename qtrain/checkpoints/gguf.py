"""GGUF checkpoints: one file, or its parts, with the config, the tokenizer and the weights.

Each tensor has a type of its own. The embedding and the head are usually quantized too, and without `output.weight`
they are one matrix.
"""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from qtrain.checkpoints.folder import split_revision
from qtrain.checkpoints.gguf_config import read_gguf_config
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, GgufFile
from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD, from_file, gguf_name, unread_names
from qtrain.checkpoints.gguf_source import find_gguf
from qtrain.checkpoints.gguf_tokenizer import read_gguf_generation_config, read_gguf_tokenizer
from qtrain.checkpoints.tensors import Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.gguf import BLOCK_TYPES, gguf_weight
from qtrain.layers.guards import FrozenParameter


class GgufCheckpoint:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        pinned, self._parts = find_gguf(source)
        name, self.commit = split_revision(pinned)
        self.file = GgufFile.open(self._parts)
        self.config = read_gguf_config(self.file)
        self.config.name_or_path = name  # an adapter finds its base by this, even once the folder holds other files
        self.is_quantized = any(tensor.kind not in FLOAT_TYPES for tensor in self.file.tensors.values())

    def read(self, model: PreTrainedModel, worker: torch.device) -> tuple[Iterator[tuple[str, Weight]], Tensors]:
        stored = self.stored_names(model)
        dense = {name: key for name, key in stored.items() if self.file.tensors[key].kind in FLOAT_TYPES}
        packed = {name.removesuffix(".weight"): key for name, key in stored.items() if name not in dense}
        tensors = Tensors({name: partial(self._floats, key) for name, key in dense.items()})
        return self._weights(packed, worker), tensors

    def weight_files(self) -> list[Path]:
        return self._parts

    def generation_config(self) -> GenerationConfig:
        return read_gguf_generation_config(self.file)

    def stored_tensors(self) -> Tensors:
        return Tensors({name: tensor.rows for name, tensor in self.file.tensors.items()})

    def stored_config(self) -> dict[str, Any]:
        return read_gguf_config(self.file).to_diff_dict()

    def stored_tokenizer(self) -> bytes:
        keys = [f"tokenizer.ggml.{name}" for name in ("model", "pre", "tokens", "merges")]
        return json.dumps([self.file.fields[key].value for key in keys if key in self.file]).encode()

    def tokenizer(self) -> PreTrainedTokenizerFast:
        return read_gguf_tokenizer(self.file)

    def stored_names(self, skeleton: PreTrainedModel) -> dict[str, str]:
        """The file's name for each of the model's tensors, once it is checked that they match one for one."""
        state = skeleton.state_dict()
        buffers = [(name, buffer) for name, buffer in skeleton.named_buffers() if name in state]
        shapes = {name: tuple(tensor.shape) for name, tensor in (*skeleton.named_parameters(), *buffers)}  # tied: once
        names = {name: gguf_name(name, skeleton.config) for name in shapes}
        for name, key in names.items():
            kind, shape, _ = self.file.tensor(key)
            if shape != shapes[name]:
                raise QtrainError(f"{key} has shape {list(shape)}, but the metadata implies {list(shapes[name])}")
            if kind not in (readable := [*FLOAT_TYPES, *(BLOCK_TYPES if len(shape) == 2 else ())]):
                raise QtrainError(f"{key} has the type {kind}, which is not supported; use {', '.join(readable)}")
        if spare := self.file.tensors.keys() - {*names.values(), *unread_names(skeleton.config)}:
            raise QtrainError(f"the model that the metadata describes has no place for the tensor {min(spare)}")
        return names

    def _floats(self, key: str) -> Tensor:
        return from_file(key, self.file.tensors[key].floats(), self.config)

    def _weights(self, keys: dict[str, str], worker: torch.device) -> Iterator[tuple[str, Weight]]:
        for module, key in keys.items():
            stored = self.file.tensors[key]
            with located(key):
                form, planes = gguf_weight(stored.kind, from_file(key, stored.rows().to(worker), self.config))
            weight = Weight(form, [FrozenParameter(plane, requires_grad=False) for plane in planes])
            yield module, weight
            if key == EMBEDDING and HEAD not in self.file.tensors:
                yield "lm_head", weight
