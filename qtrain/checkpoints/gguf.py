"""GGUF checkpoints: one file, or its parts, with the config, the tokenizer and the weights.

Each tensor has a type of its own. The embedding and the head are usually quantized too, and without `output.weight`
they are one matrix.
"""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from qtrain.checkpoints.experts import read_only_share
from qtrain.checkpoints.folder import split_revision
from qtrain.checkpoints.gguf_config import read_gguf_config
from qtrain.checkpoints.gguf_contents import GgufContents, stored_shapes
from qtrain.checkpoints.gguf_experts import gguf_stack
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, GgufFile
from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD, from_file, input_order
from qtrain.checkpoints.gguf_source import find_gguf
from qtrain.checkpoints.gguf_tokenizer import read_gguf_generation_config, read_gguf_tokenizer
from qtrain.checkpoints.quantization import PackedWeights
from qtrain.checkpoints.tensors import Tensors
from qtrain.errors import located
from qtrain.formats.base import Weight
from qtrain.formats.gguf import gguf_weight
from qtrain.formats.stack import Stack
from qtrain.layers.experts.share import Share
from qtrain.layers.guards import FrozenParameter


class GgufCheckpoint(GgufContents):
    def __init__(self, source: str | os.PathLike[str]) -> None:
        pinned, self._parts = find_gguf(source)
        name, self.commit = split_revision(pinned)
        super().__init__(GgufFile.open(self._parts))
        self.config.name_or_path = name  # an adapter finds its base by this, even once the folder holds other files
        self.is_quantized = any(tensor.kind not in FLOAT_TYPES for tensor in self.file.tensors.values())

    def read(
        self, model: PreTrainedModel, worker: torch.device, share: Share | None = None
    ) -> tuple[PackedWeights, Tensors]:
        stored, stacks = self.stored_names(model), self.stored_stacks(model)
        dense = {name: key for name, key in stored.items() if self._is_dense(key) or self._is_decoded(key)}
        packed = {name.removesuffix(".weight"): key for name, key in stored.items() if name not in dense}
        shapes = stored_shapes(model)
        readers: dict[str, Callable[[], Tensor]] = {
            name: partial(self._floats, key, shapes[name]) for name, key in dense.items()
        }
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

    def _is_decoded(self, key: str) -> bool:
        """Inputs cannot be put in another order while they are packed."""
        return input_order(key, self.config) is not None

    def _floats(self, key: str, shape: tuple[int, ...]) -> Tensor:
        return from_file(key, self.file.tensors[key].floats().view(shape), self.config)

    def _joined(self, keys: list[str]) -> Tensor:
        return torch.cat([self.file.tensors[key].floats() for key in keys], dim=1)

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
