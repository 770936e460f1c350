"""What a checkpoint supplies to a model, whether it is a folder of safetensors or a GGUF file."""

import os
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from qtrain.checkpoints.config import read_config, read_generation_config
from qtrain.checkpoints.conversions import convert, converters_of
from qtrain.checkpoints.dense import refuse_packed
from qtrain.checkpoints.expert_layers import join_experts, read_with_experts
from qtrain.checkpoints.experts import expert_weights, read_only_share
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.gguf_source import is_gguf, require_gguf_package
from qtrain.checkpoints.hub import pinned_revisions
from qtrain.checkpoints.messages import brief_errors
from qtrain.checkpoints.quantization import PackedWeights
from qtrain.checkpoints.skeleton import linear_shapes, router_shapes, tensor_renamer
from qtrain.checkpoints.split_layers import join_halves
from qtrain.checkpoints.tensors import Tensors, weight_files
from qtrain.checkpoints.text_model import drop_absent_towers
from qtrain.layers.experts.share import Share


class Checkpoint(Protocol):
    config: PreTrainedConfig
    is_quantized: bool
    commit: str | None  # on the Hub

    def read(
        self, model: PreTrainedModel, worker: torch.device, share: Share | None = None
    ) -> tuple[PackedWeights, Tensors]:
        """For the skeleton `model`: the packed weights, and the tensors that are left once those are read.

        With a `share` of the experts, the skeleton loses the others.
        """

    def weight_files(self) -> list[Path]: ...

    def generation_config(self) -> GenerationConfig | None: ...

    def stored_tensors(self) -> Tensors:
        """Under the files' own names."""

    def stored_config(self) -> dict[str, Any]: ...

    def stored_tokenizer(self) -> bytes | None:
        """Whatever decides the tokens."""


@brief_errors()
@pinned_revisions()
def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Reads no weights yet."""
    if not is_gguf(source):
        return FolderCheckpoint(Folder(source))
    require_gguf_package()
    from qtrain.checkpoints.gguf import GgufCheckpoint

    return GgufCheckpoint(source)


class FolderCheckpoint:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.commit = folder, folder.commit
        self.config, self.settings = read_config(folder)
        self.is_quantized = self.settings is not None

    def read(
        self, model: PreTrainedModel, worker: torch.device, share: Share | None = None
    ) -> tuple[PackedWeights, Tensors]:
        tensors = Tensors.open(self.weight_files(), tensor_renamer(model))
        convert(tensors, model, converters_of(model))
        drop_absent_towers(model, tensors.remaining())
        if share:
            read_only_share(model, tensors, share)
        experts = expert_weights(model, tensors.remaining())
        if not self.settings:
            refuse_packed(tensors)
            join_experts(tensors, experts)
            return iter(()), tensors
        join_halves(tensors, shapes := linear_shapes(model) | router_shapes(model))
        # Any linear may have been left dense, so each is decided by the tensors that it has.
        return read_with_experts(self.settings, tensors, shapes, experts), tensors

    def weight_files(self) -> list[Path]:
        return weight_files(self.folder, self.settings.file_stem if self.settings else None)

    def generation_config(self) -> GenerationConfig | None:
        return read_generation_config(self.folder)

    def stored_tensors(self) -> Tensors:
        return Tensors.open(self.weight_files())

    def stored_config(self) -> dict[str, Any]:
        return self.folder.read_json("config.json") or {}

    def stored_tokenizer(self) -> bytes | None:
        paths = map(self.folder.or_cache().find, ("tokenizer.json", "tokenizer.model", "vocab.json"))
        return next((path.read_bytes() for path in paths if path), None)
