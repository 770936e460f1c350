"""A dense checkpoint whose blocks are read one at a time, so that the whole model is never in any memory."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from qtrain.checkpoints.bare_weights import needed_dense
from qtrain.checkpoints.config import read_config
from qtrain.checkpoints.conversions import convert, converters_of, reverted
from qtrain.checkpoints.dense import fill, read_dense, refuse_packed, refuse_unplaced
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.skeleton import build_skeleton, linear_shapes, tensor_renamer
from qtrain.checkpoints.tensors import Shapes, Tensors, weight_files
from qtrain.checkpoints.text_model import drop_absent_towers, text_blocks
from qtrain.errors import QtrainError
from qtrain.rules import matches


class Source:
    def __init__(self, source: str, dtype: torch.dtype) -> None:
        self.folder, self._dtype = Folder(source), dtype
        config, quantization = read_config(self.folder)
        if quantization:
            raise QtrainError("this checkpoint is quantized already; start from a dense one, as `qtrain merge` writes")
        self.model = build_skeleton(config, dtype).eval()
        self.blocks = text_blocks(self.model)
        if not self.blocks:
            raise QtrainError(f"transformers does not name the blocks of a {config.model_type} model")
        self._files, self.rename = weight_files(self.folder), tensor_renamer(self.model)
        self._stored_names = {self.rename(name): name for name in Tensors.open(self._files).remaining()}
        self._converters = converters_of(self.model)
        self._converted = convert(Tensors.open(self._files, self.rename), self.model, self._converters)
        drop_absent_towers(self.model, self._open().remaining())

        # Checked now, and not after hours of work.
        tensors, self._names = self._open(), self.model.state_dict().keys()
        refuse_packed(tensors)
        refuse_unplaced(self.model, [name for name in tensors.remaining() if name not in self._names])
        prefixes = tuple(f"{name}." for name in self.blocks)
        outside = {name for name in self._names if not name.startswith(prefixes)}
        fill(self.model, tensors, dtype, torch.device("cpu"), only=outside)
        for name, block in self.blocks.items():  # opened anew, so that one block's pages are mapped at a time
            for _ in read_dense(self.model, self._open(), only=block.state_dict(prefix=f"{name}.")):
                pass

    @property
    def stamp(self) -> list[tuple[str, int, int]]:
        """Changes when the weights do."""
        return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in self._files]

    def shapes(self, keep_dense: Sequence[str]) -> tuple[dict[str, Shapes], list[str]]:
        """Each block's linear layers that are to be quantized, and those that are not."""
        linears = {name: linear_shapes(block, name) for name, block in self.blocks.items()}
        layers = [layer for shapes in linears.values() for layer in shapes]
        dense = needed_dense(self.model).intersection(layers)
        for pattern in keep_dense:
            if not (found := [layer for layer in layers if matches(pattern, layer)]):
                kinds = ", ".join(sorted({layer.rpartition(".")[2] for layer in layers}))
                raise QtrainError(f"keep_dense names {pattern}, but the blocks' linear layers are {kinds}")
            dense.update(found)
        if unfit := [layer for layer in layers if layer not in dense and f"{layer}.weight" in self._converted]:
            raise QtrainError(f"the checkpoint stores {unfit[0]} in another form than the model has; keep it dense")
        if len(dense) == len(layers):
            raise QtrainError("keep_dense leaves nothing to quantize")
        chosen = {name: {key: own[key] for key in own if key not in dense} for name, own in linears.items()}
        return chosen, [layer for layer in layers if layer in dense]

    def read_block(self, name: str, device: torch.device) -> None:
        block = self.blocks[name]
        fill(self.model, self._open(), self._dtype, device, only=block.state_dict(prefix=f"{name}."))
        block.to(device)

    def dense_weight(self, layer: str) -> Tensor:
        """As it is stored: the dtype that blocks run in may be coarser."""
        return self._open().take_reals(f"{layer}.weight", self.model.get_parameter(f"{layer}.weight").shape)

    def tensors_but(self, weights: Container[str]) -> dict[str, Tensor]:
        tensors = self._open()
        return {name: tensors.take(name) for name in self._names if name in tensors and name not in weights}

    def with_stored_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Other readers know a model by its checkpoints' names, which transformers changes as it loads some."""

        def stored_name(name: str) -> str:
            layer, _, key = name.rpartition(".")
            return self._stored_names.get(name) or self._stored_names[f"{layer}.weight"].removesuffix("weight") + key

        converted = {name: tensor for name, tensor in tensors.items() if name in self._converted}
        renamed = {stored_name(name): tensor for name, tensor in tensors.items() if name not in converted}
        return renamed | reverted(converted, self.model)

    def _open(self) -> Tensors:
        convert(tensors := Tensors.open(self._files, self.rename), self.model, self._converters)
        return tensors
