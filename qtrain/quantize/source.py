"""A dense checkpoint whose blocks are read one at a time, so that the whole model is never in any memory."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qtrain.checkpoints.bare_weights import needed_dense
from qtrain.checkpoints.config import read_config
from qtrain.checkpoints.conversions import convert, converters_of, reverted
from qtrain.checkpoints.dense import fill, read_dense, refuse_packed, refuse_unplaced
from qtrain.checkpoints.expert_layers import join_experts
from qtrain.checkpoints.experts import ExpertWeights, expert_weights
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.skeleton import build_skeleton, configs_in, linear_shapes, router_shapes, tensor_renamer
from qtrain.checkpoints.tensors import Tensors, weight_files
from qtrain.checkpoints.text_model import drop_absent_towers, text_blocks
from qtrain.errors import QtrainError
from qtrain.layers.experts.routers import router_linears
from qtrain.quantize.chosen import Chosen
from qtrain.rules import matches


class Source:
    def __init__(self, source: str, dtype: torch.dtype) -> None:
        self.folder, self._dtype = Folder(source), dtype
        config, quantization = read_config(self.folder)
        if quantization:
            raise QtrainError("this checkpoint is quantized already; start from a dense one, as `qtrain merge` writes")
        for part in configs_in(config):
            if getattr(part, "output_router_logits", False):  # which adds the routers' loss to the perplexity's
                part.output_router_logits = False
        self.model = build_skeleton(config, dtype).eval()
        self.blocks = text_blocks(self.model)
        if not self.blocks:
            raise QtrainError(f"transformers does not name the blocks of a {config.model_type} model")
        self._files, self.rename = weight_files(self.folder), tensor_renamer(self.model)
        self.stored_names = {self.rename(name): name for name in Tensors.open(self._files).remaining()}
        self._converters = converters_of(self.model)
        self._converted = convert(Tensors.open(self._files, self.rename), self.model, self._converters)
        drop_absent_towers(self.model, stored := self._open_apart().remaining())
        self._experts = expert_weights(self.model, stored)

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

    def choose(self, keep_dense: Sequence[str]) -> tuple[dict[str, Chosen], list[str]]:
        """What is to be quantized in each block, and the layers that are not, with `*` for the experts' numbers."""
        linears = {name: linear_shapes(block, name) for name, block in self.blocks.items()}
        layers = [layer for shapes in linears.values() for layer in shapes]
        experts = self._experts_as_layers()
        names = [*layers, *(weights.name for weights in experts)]
        dense = (needed_dense(self.model) | router_linears(self.model)).intersection(layers)
        for pattern in keep_dense:
            if not (found := [name for name in names if matches(pattern, name)]):
                kinds = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
                raise QtrainError(f"keep_dense names {pattern}, but the blocks' linear layers are {kinds}")
            dense.update(found)
        if unfit := [layer for layer in layers if layer not in dense and f"{layer}.weight" in self._converted]:
            raise QtrainError(f"the checkpoint stores {unfit[0]} in another form than the model has; keep it dense")
        if len(dense) == len(names):
            raise QtrainError("keep_dense leaves nothing to quantize")

        chosen = {name: Chosen({key: own[key] for key in own if key not in dense}, {}) for name, own in linears.items()}
        left = [layer for layer in layers if layer in dense]
        for weights in experts:
            if weights.name in dense:
                left += _starred(weights)
            else:
                block = next(name for name in chosen if weights.module.startswith(f"{name}."))
                chosen[block].experts.setdefault(weights.module, []).append(weights)
        return chosen, left

    def layers(self, blocks: Iterable[Chosen]) -> dict[str, tuple[int, int] | None]:
        """All the model's, with `*` for the experts' numbers, and the shapes of those that are to be quantized."""
        layers: dict[str, tuple[int, int] | None] = dict.fromkeys(linear_shapes(self.model) | router_shapes(self.model))
        layers |= {name: None for weights in self._experts_as_layers() for name in _starred(weights)}
        for chosen in blocks:
            layers |= chosen.linears
            for weights in chosen.projections:
                layers |= dict.fromkeys(_starred(weights), next(iter(weights.layer_shapes().values())))
        return layers

    def read_block(self, name: str, device: torch.device) -> None:
        block = self.blocks[name]
        fill(self.model, self._open(), self._dtype, device, only=block.state_dict(prefix=f"{name}."))
        block.to(device)

    def dense_weights(self, chosen: Chosen) -> dict[str, Tensor]:
        """As they are stored: the dtype that blocks run in may be coarser."""
        return chosen.weights(self.model, self._open().take)

    def tensors_but(self, blocks: Iterable[Chosen]) -> dict[str, Tensor]:
        tensors, quantized = self._open_apart(), set()
        for chosen in blocks:
            quantized |= {f"{layer}.weight" for layer in chosen.shapes} | {own.name for own in chosen.projections}
        names = [*self._names, *(f"{layer}.weight" for weights in self._experts for layer in weights.layer_shapes())]
        return {name: tensors.take(name) for name in names if name in tensors and name not in quantized}

    def with_stored_names(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Other readers know a model by its checkpoints' names, which transformers changes as it loads some."""

        def stored_name(name: str) -> str:
            layer, _, key = name.rpartition(".")
            if stored := self.stored_names.get(name):
                return stored
            if stored := self.stored_names.get(f"{layer}.weight"):
                return stored.removesuffix("weight") + key
            # An expert's layer, which the source has in a stack. It goes beside that, if that has the model's own name.
            module = layer.rsplit(".", 2)[0]
            home, _, stack = self.stored_names.get(f"{module}.down_proj", "").rpartition(".")
            return home + name.removeprefix(module) if stack == "down_proj" else name

        converted = {name: tensor for name, tensor in tensors.items() if name in self._converted}
        renamed = {stored_name(name): tensor for name, tensor in tensors.items() if name not in converted}
        return renamed | reverted(converted, self.model)

    def _experts_as_layers(self) -> list[ExpertWeights]:
        """Those of the blocks. They keep the source's layers, and stacks get the family's usual ones."""
        pairs = zip(self._experts, expert_weights(self.model), strict=True)
        prefixes = tuple(f"{name}." for name in self.blocks)
        return [usual if own.is_stacked else own for own, usual in pairs if own.module.startswith(prefixes)]

    def _open(self) -> Tensors:
        """As the model holds them."""
        join_experts(tensors := self._open_apart(), self._experts)
        return tensors

    def _open_apart(self) -> Tensors:
        """With the experts as they are stored."""
        convert(tensors := Tensors.open(self._files, self.rename), self.model, self._converters)
        return tensors


def _starred(weights: ExpertWeights) -> list[str]:
    return [f"{weights.module}.*.{part}" for part in weights.parts]
