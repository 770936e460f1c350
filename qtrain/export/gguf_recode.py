"""Gives a GGUF tensor new codes under its old scales.

Rounding to the type that a tensor had gives nearly its old scales and then its old codes, which erases a small update.
So such a tensor has only its codes chosen again, which needs no encoder.
"""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.gguf_experts import gguf_stack, with_expert_codes
from qtrain.checkpoints.gguf_file import GgufFile, GgufTensor
from qtrain.checkpoints.gguf_layout import input_order
from qtrain.checkpoints.gguf_tokenizer import read_gguf_tokenizer
from qtrain.checkpoints.load import default_device
from qtrain.errors import located
from qtrain.export.gguf_calibration import damped_hessians
from qtrain.export.gguf_tools import WINDOW
from qtrain.export.gguf_writing import encoded
from qtrain.formats.grid import Grid
from qtrain.quantize.hessians import require_enough_tokens
from qtrain.quantize.recode import round_at_random, round_for_inputs

logger = logging.getLogger(__name__)

_LARGE_CHANGE = 0.6  # in steps of the grid: twice the error of rounding, which then cannot erase it
_LEAST_SHARE, _OVERSHOOT = 0.25, 0.75  # on SmolLM2, a power of 0.5 gives 0.9 of the update and a power of 1 gives 1.1


class MergedTensor(NamedTuple):
    module: str
    original: GgufTensor
    values: Callable[[], Tensor]  # in float32, as the file lays them out
    is_untouched: bool  # quantized and with no adapter, so that the original's bytes are exact
    has_trained_rows: bool = False  # those of single tokens
    keeps_type: bool = False  # as norms, biases and routers do

    @property
    def is_stack(self) -> bool:
        return len(self.original.shape) == 3

    def encoded(self, kind: str) -> GgufTensor:
        return encoded(kind, self.original.shape, self.values)


def is_large_change(tensor: MergedTensor) -> bool:
    norms = [((aim - grid.values(grid.codes)).norm(), grid.spacing(grid.codes).norm()) for grid, aim in _aims(tensor)]
    change, step = torch.tensor(norms).norm(dim=0)
    return bool(change > _LARGE_CHANGE * step)


def _aims(tensor: MergedTensor) -> Iterator[tuple[Grid, Tensor]]:
    """The grid and the targets of its matrix, or of each expert's in turn."""
    device, original = default_device(), tensor.original
    if not tensor.is_stack:
        yield original.grid(device), tensor.values().to(device)[..., None]
        return
    stack = gguf_stack(original.kind, original.rows().to(device))
    for expert, values in enumerate(tensor.values()):
        yield stack.format.grid(stack.expert(expert).tensors), values.to(device)[..., None]


def _with_codes(tensor: MergedTensor, codes: Iterator[Tensor]) -> GgufTensor:
    if not tensor.is_stack:
        return tensor.original.with_codes(next(codes))
    kind, pairs = tensor.original.kind, zip(tensor.original.rows(), codes, strict=True)
    stored = torch.stack([with_expert_codes(kind, rows, own).cpu() for rows, own in pairs])
    return tensor.original._replace(read=stored.numpy().ravel)


def recode_tensors(
    base: PreTrainedModel, tensors: dict[str, MergedTensor], windows: Tensor | None, seed: int
) -> dict[str, GgufTensor]:
    names, device = {tensor.module: name for name, tensor in tensors.items() if not tensor.is_stack}, default_device()
    random, recoded = torch.Generator(device).manual_seed(seed), {}

    def recode(name: str, hessian: Tensor | None) -> None:
        aims = _aims(tensors[name])
        if hessian is not None and (order := input_order(name, base.config)) is not None:
            hessian = hessian[order][:, order]
        codes = (round_at_random(*aim, random) if hessian is None else _round_in_full(*aim, hessian) for aim in aims)
        recoded[name] = _with_codes(tensors[name], codes)

    if windows is not None:
        for module, hessian in damped_hessians(base, names, windows, device):
            with located(names[module]):
                recode(names[module], hessian)
    for name in [name for name in tensors if name not in recoded]:  # with text, only tables and experts
        recode(name, None)
    return recoded


def _round_in_full(grid: Grid, targets: Tensor, hessian: Tensor) -> Tensor:
    """The codes of least error leave out much of a small update, which costs more than noise. So aim past it."""
    present = grid.values(grid.codes)
    change, made = targets - present, grid.values(round_for_inputs(grid, targets, hessian)) - present
    pull = change.flatten(1) @ hessian
    share = ((pull * made.flatten(1)).sum() / (pull * change.flatten(1)).sum()).nan_to_num(1).clamp(_LEAST_SHARE, 1)
    return round_for_inputs(grid, present + change / share**_OVERSHOOT, hessian)


def calibration_windows(file: GgufFile, text: str | None) -> Tensor | None:
    if not text:
        logger.warning("Rounding stochastically, which adds noise. To calibrate, pass the training data as --data.")
        return None
    ids = torch.tensor(read_gguf_tokenizer(file).encode(text, add_special_tokens=False))
    length = min(WINDOW, len(ids))
    windows = ids[: len(ids) // length * length].view(-1, length)
    shapes = {name: tensor.shape for name, tensor in file.tensors.items() if name.startswith("blk.")}
    require_enough_tokens(windows, {name: shape[1] for name, shape in shapes.items() if len(shape) == 2})
    return windows
