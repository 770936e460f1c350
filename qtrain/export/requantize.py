"""Merges adapters into a quantized base that stays quantized. Only one block at a time is dense."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from qtrain.checkpoints.skeleton import linear_shapes, out_by_in, require_known_ids
from qtrain.checkpoints.text_model import text_blocks
from qtrain.errors import QtrainError
from qtrain.export.merge import fill_merged, stays_tied
from qtrain.formats.base import Weight
from qtrain.layers.linear import QuantLinear, stored_weight
from qtrain.quantize.blockwise import Shell
from qtrain.quantize.hessians import require_enough_tokens
from qtrain.quantize.imitation import Matrix, aim, imitate
from qtrain.quantize.recode import round_at_random


class Merged(NamedTuple):
    """All in the host's memory, under the names that the model has without its adapters."""

    packed: dict[str, Weight]  # every quantized layer's
    changed: set[str]  # those of them that were rounded again
    dense: dict[str, Tensor]  # every other tensor, in float32
    is_tied: bool


@torch.no_grad()
def requantize(
    model: PreTrainedModel, source: PreTrainedModel, windows: Tensor | None, device: torch.device, seed: int
) -> Merged:
    """`source` is in float32 on the CPU, and `model` is its untied skeleton. `windows` are ids to calibrate on."""
    layers, blocks = quantized_layers(model, source), text_blocks(model)
    if windows is not None:
        _check(model, blocks, layers, windows)
    random = torch.Generator(device).manual_seed(seed)
    recoded: dict[str, Weight] = {}
    dense: dict[str, Tensor] = {}

    def merge(modules: dict[str, nn.Module]) -> list[Matrix]:
        """Fill them, keep their dense tensors, and return their quantized matrices that the adapters change."""
        fill_merged(modules.items(), source, torch.float32)
        for name, module in modules.items():
            own = [key for key in module.state_dict() if "." not in key and (name not in layers or key != "weight")]
            dense.update({f"{name}.{key}".lstrip("."): getattr(module, key).data for key in own})
        return _changed_matrices(model, source, {name: layers[name] for name in modules if name in layers})

    def round_without_text(matrices: Iterable[Matrix]) -> None:
        for matrix in matrices:
            grid, targets = aim(matrix, [_weight_of(model, name).to(device) for name in matrix])
            tensors = [tensor.cpu() for tensor in grid.store(round_at_random(grid, targets, random))]
            recoded.update({name: Weight(form, tensors) for name, (form, _) in matrix.items()})

    inside = {part for block in blocks.values() for part in block.modules()}
    round_without_text(merge({name: part for name, part in model.named_modules() if part not in inside}))
    for index, (name, block) in enumerate(tqdm(blocks.items(), unit="block")):
        matrices = merge(dict(block.named_modules(prefix=name)))
        if windows is None:
            round_without_text(matrices)
        else:
            block.to(device)
            if index == 0:
                shell = Shell(model, list(blocks.values()), windows[0], device)
                ideal = shell.embed(windows)
                actual = [window.clone() for window in ideal]
            recoded |= imitate(shell.calls[index], name, matrices, ideal, actual)
        block.to("meta")

    packed = {name: stored_weight(layer) for name, layer in layers.items()} | recoded
    return Merged(packed, set(recoded), dense, stays_tied(source, model))


def quantized_layers(skeleton: PreTrainedModel, source: PreTrainedModel) -> dict[str, QuantLinear]:
    """From inside their adapters."""
    parts = ((name, part) for name in linear_shapes(skeleton) for part in source.get_submodule(name).modules())
    return {name: part for name, part in parts if isinstance(part, QuantLinear)}


def _weight_of(model: PreTrainedModel, name: str) -> Tensor:
    layer: Any = model.get_submodule(name)
    return out_by_in(layer, layer.weight)


def _changed_matrices(model: PreTrainedModel, source: PreTrainedModel, layers: dict[str, QuantLinear]) -> list[Matrix]:
    def is_changed(name: str) -> bool:
        is_wrapped = source.get_submodule(name) is not layers[name]
        return is_wrapped and not torch.equal(_weight_of(model, name), layers[name].dequantize(torch.float32))

    matrices: dict[Tensor, Matrix] = {}
    for name, layer in layers.items():
        matrices.setdefault(layer.first_tensor, {})[name] = stored_weight(layer)
    return [matrix for matrix in matrices.values() if any(map(is_changed, matrix))]


def _check(
    model: PreTrainedModel, blocks: dict[str, nn.Module], layers: dict[str, QuantLinear], windows: Tensor
) -> None:
    if not blocks:
        raise QtrainError(f"transformers does not name the blocks of a {model.config.model_type} model; leave out data")
    require_known_ids(model, windows.max())
    require_enough_tokens(windows, {name: layer.in_features for name, layer in layers.items()})
