"""GGUF checkpoints: one file, or its parts, with the config, the tokenizer and the weights.

Each tensor has a type of its own. The embedding and the head are usually quantized too, and without `output.weight`
they are one matrix.
"""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from qtrain.checkpoints.experts import expert_weights, read_only_share
from qtrain.checkpoints.folder import split_revision
from qtrain.checkpoints.gguf_config import read_gguf_config
from qtrain.checkpoints.gguf_experts import STACK_TYPES, gguf_stack, stack_names
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, GgufFile
from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD, from_file, gguf_name, unread_names
from qtrain.checkpoints.gguf_source import find_gguf
from qtrain.checkpoints.gguf_tokenizer import read_gguf_generation_config, read_gguf_tokenizer
from qtrain.checkpoints.quantization import PackedWeights
from qtrain.checkpoints.tensors import Tensors
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.gguf import BLOCK_TYPES, gguf_weight
from qtrain.formats.stack import Stack
from qtrain.layers.experts.share import Share
from qtrain.layers.guards import FrozenParameter


class GgufCheckpoint:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        pinned, self._parts = find_gguf(source)
        name, self.commit = split_revision(pinned)
        self.file = GgufFile.open(self._parts)
        self.config = read_gguf_config(self.file)
        self.config.name_or_path = name  # an adapter finds its base by this, even once the folder holds other files
        self.is_quantized = any(tensor.kind not in FLOAT_TYPES for tensor in self.file.tensors.values())

    def read(
        self, model: PreTrainedModel, worker: torch.device, share: Share | None = None
    ) -> tuple[PackedWeights, Tensors]:
        stored, stacks = self.stored_names(model), self.stored_stacks(model)
        dense = {name: key for name, key in stored.items() if self._is_dense(key)}
        packed = {name.removesuffix(".weight"): key for name, key in stored.items() if name not in dense}
        readers: dict[str, Callable[[], Tensor]] = {name: partial(self._floats, key) for name, key in dense.items()}
        readers |= {name: partial(self._joined, keys) for name, keys in stacks.items() if self._is_dense(keys[0])}
        packed_stacks = {name: keys for name, keys in stacks.items() if name not in readers}
        tensors = Tensors(readers)
        if share:
            read_only_share(model, tensors, share)
        return itertools.chain(self._weights(packed, worker), self._stacks(packed_stacks, worker, share)), tensors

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
        """The file's name for each tensor but the experts', once it is checked that they all match one for one."""
        state, stacks = skeleton.state_dict(), self.stored_stacks(skeleton)
        buffers = [(name, buffer) for name, buffer in skeleton.named_buffers() if name in state]
        shapes = {name: tuple(tensor.shape) for name, tensor in (*skeleton.named_parameters(), *buffers)}  # tied: once
        names = {name: gguf_name(name, skeleton.config) for name in shapes if name not in stacks}
        for name, key in names.items():
            self._check(key, shapes[name], BLOCK_TYPES if len(shapes[name]) == 2 else ())
        placed = {*names.values(), *itertools.chain(*stacks.values()), *unread_names(skeleton.config)}
        if spare := self.file.tensors.keys() - placed:
            raise QtrainError(f"the model that the metadata describes has no place for the tensor {min(spare)}")
        return names

    def stored_stacks(self, skeleton: PreTrainedModel) -> dict[str, list[str]]:
        """The same for each Parameter of the experts, which may be two tensors, side by side along the outputs."""
        stacks = {}
        for weights in expert_weights(skeleton):
            count, outputs, inputs = weights.shape
            stacks[weights.name] = keys = stack_names(weights, self.file.tensors)
            for key in keys:
                self._check(key, (count, outputs // len(keys), inputs), STACK_TYPES)
            if len(set(map(self._is_dense, keys))) > 1:
                raise QtrainError(f"only one of {' and '.join(keys)} is quantized; qtrain needs both, or neither")
        return stacks

    def _check(self, key: str, implied: tuple[int, ...], packed_types: Iterable[str]) -> None:
        kind, shape, _ = self.file.tensor(key)
        if shape != implied:
            raise QtrainError(f"{key} has shape {list(shape)}, but the metadata implies {list(implied)}")
        if kind not in (readable := [*FLOAT_TYPES, *packed_types]):
            raise QtrainError(f"{key} has the type {kind}, which is not supported; use {', '.join(readable)}")

    def _is_dense(self, key: str) -> bool:
        return self.file.tensors[key].kind in FLOAT_TYPES

    def _floats(self, key: str) -> Tensor:
        return from_file(key, self.file.tensors[key].floats(), self.config)

    def _joined(self, keys: list[str]) -> Tensor:
        return torch.cat(list(map(self._floats, keys)), dim=1)

    def _stacks(self, keys: dict[str, list[str]], worker: torch.device, share: Share | None) -> PackedWeights:
        def stack(key: str) -> Stack:
            kind, rows = self.file.tensors[key].kind, self.file.tensors[key].rows()
            with located(key):
                return gguf_stack(kind, (rows[share.among(len(rows))] if share else rows).to(worker))

        return ((name, list(map(stack, parts))) for name, parts in keys.items())

    def _weights(self, keys: dict[str, str], worker: torch.device) -> Iterator[tuple[str, Weight]]:
        for module, key in keys.items():
            stored = self.file.tensors[key]
            with located(key):
                form, planes = gguf_weight(stored.kind, from_file(key, stored.rows().to(worker), self.config))
            weight = Weight(form, [FrozenParameter(plane, requires_grad=False) for plane in planes])
            yield module, weight
            if key == EMBEDDING and HEAD not in self.file.tensors:
                yield "lm_head", weight
