"""Merges adapters into a quantized base that stays quantized. Only one block at a time is dense."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from qtrain.checkpoints.skeleton import linear_shapes, out_by_in, require_known_ids
from qtrain.checkpoints.text_model import text_blocks
from qtrain.errors import QtrainError, located
from qtrain.export.experts import AdaptedExperts
from qtrain.export.merge import fill_merged, stays_tied
from qtrain.formats.base import Weight
from qtrain.formats.stack import Stack
from qtrain.layers.experts.stacks import packed_stacks, projection_names
from qtrain.layers.linear import QuantLinear, stored_weight
from qtrain.quantize.blockwise import Shell
from qtrain.quantize.hessians import require_enough_tokens
from qtrain.quantize.imitation import Matrix, aim, imitate
from qtrain.quantize.recode import round_at_random


class Merged(NamedTuple):
    """All in the host's memory, under the names that the model has without its adapters."""

    packed: dict[str, Weight]  # every quantized layer's
    changed: set[str]  # those of them that were rounded again
    stacks: dict[str, list[Stack]]  # every packed projection of experts, by its Parameter's name
    dense: dict[str, Tensor]  # every other tensor, in float32
    is_tied: bool


@torch.no_grad()
def requantize(
    model: PreTrainedModel, source: PreTrainedModel, windows: Tensor | None, device: torch.device, seed: int
) -> Merged:
    """`source` is in float32 on the CPU, and `model` is its untied skeleton. `windows` are ids to calibrate on."""
    layers, blocks = quantized_layers(model, source), text_blocks(model)
    if (windows := windows if layers else None) is not None:
        _check(model, blocks, layers, windows)
    random = torch.Generator(device).manual_seed(seed)
    stacks = _recoded_experts(source, random)
    packed_names = {*stacks, *(f"{name}.weight" for name in layers)}
    recoded: dict[str, Weight] = {}
    dense: dict[str, Tensor] = {}

    def merge(modules: dict[str, nn.Module]) -> list[Matrix]:
        """Fill them, keep their dense tensors, and return their quantized matrices that the adapters change."""
        fill_merged(modules.items(), source, torch.float32, stacks if windows is None else ())
        for name, module in modules.items():
            own = [key for key in module.state_dict() if "." not in key and f"{name}.{key}" not in packed_names]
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
    return Merged(packed, set(recoded), stacks, dense, stays_tied(source, model))


def quantized_layers(skeleton: PreTrainedModel, source: PreTrainedModel) -> dict[str, QuantLinear]:
    """From inside their adapters."""
    parts = ((name, part) for name in linear_shapes(skeleton) for part in source.get_submodule(name).modules())
    return {name: part for name, part in parts if isinstance(part, QuantLinear)}


def packed_experts(source: PreTrainedModel) -> dict[str, AdaptedExperts]:
    """By the Parameter's name, for each projection that is packed."""
    return {
        f"{path}.{name}": adapted
        for path, adapted in AdaptedExperts.all_in(source).items()
        for name in projection_names(adapted.experts)
        if packed_stacks(adapted.experts, name)
    }


def _recoded_experts(source: PreTrainedModel, random: torch.Generator) -> dict[str, list[Stack]]:
    """Stochastically, even with text: that gives each expert too few tokens to measure its inputs."""
    packed, stacks = packed_experts(source), {}
    for name, adapted in tqdm(packed.items(), unit="stack", disable=not packed):
        with located(name):
            stacks[name] = adapted.recoded(name.rpartition(".")[2], random)
    return stacks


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
