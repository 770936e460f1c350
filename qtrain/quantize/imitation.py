"""Gives a block's quantized layers the codes with which it best imitates a dense block, a group of layers at a time.

The dense block reads the dense model's hidden states, and its imitator those of the model as rounded so far. So each
layer aims at the dense layer's outputs, and not at its weight, and makes up for what the layers before it lost.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qtrain.checkpoints.skeleton import out_by_in
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight, decode_transposed
from qtrain.formats.grid import Grid
from qtrain.quantize.blockwise import BlockCall, Reached, Window
from qtrain.quantize.hessians import DAMPING, damped, input_groups
from qtrain.quantize.recode import round_for_inputs

Matrix = dict[str, Weight]  # the layers that read one stored matrix, by name


def imitate(
    dense: BlockCall, prefix: str, matrices: Sequence[Matrix], ideal: Sequence[Window], actual: Sequence[Window]
) -> dict[str, Weight]:
    """Return the layers' new weights. `ideal` and `actual`, the two models' hidden states, pass through the block."""
    imitator = dense._replace(block=copy.deepcopy(dense.block))
    originals, layers = (dict(call.block.named_modules(prefix=prefix)) for call in (dense, imitator))
    groups = input_groups(imitator, {name: layers[name] for matrix in matrices for name in matrix}, actual[0])
    recoded: dict[str, Weight] = {}
    for group in groups:
        own, theirs = [layers[name] for name in group], [originals[name] for name in group]
        ends_block = group is groups[-1] and len(group) == 1 and _adds_to_output(imitator, own[0], actual[0])
        pairs = (
            (_observe(imitator, own, window, ends_block), _observe(dense, theirs, wanted, ends_block)[1])
            for wanted, window in zip(ideal, actual, strict=True)
        )
        with located(group[0]):
            hessian, correction = _regress(pairs)
        weights = {name: out_by_in(layer, layer.weight) for name, layer in zip(group, own, strict=True)}
        for weight, part in zip(weights.values(), correction.split(list(map(len, weights.values()))), strict=True):
            weight += part
        for matrix in (matrix for matrix in matrices if next(iter(matrix)) in group):
            grid, targets = aim(matrix, [weights[name] for name in matrix])
            tensors = grid.store(round_for_inputs(grid, targets, damped(grid.hessian(hessian))))
            for name, (form, _) in matrix.items():
                weights[name].copy_(decode_transposed([new := Weight(form, tensors)], torch.float32).T)
                recoded[name] = new.to("cpu")
    dense.advance(ideal)
    imitator.advance(actual)
    return recoded


def aim(matrix: Matrix, wanted: Sequence[Tensor]) -> tuple[Grid, Tensor]:
    """The matrix's grid, on the device of the `[out, in]` weights that its layers should have, and those as targets."""
    weights = [weight.to(wanted[0].device) for weight in matrix.values()]
    grids = [form.grid(tensors) for form, tensors in weights]  # which differ only in the layer's part of the matrix
    targets = grids[0].values(grids[0].codes)
    for grid, new, old in zip(grids, wanted, weights, strict=True):
        targets += grid.shift_for(new - decode_transposed([old], torch.float32).T)
    return grids[0], targets


def _observe(call: BlockCall, layers: Sequence[nn.Module], window: Window, to_end: bool) -> tuple[Tensor, Tensor]:
    """The input that the layers share, and their outputs side by side, or with `to_end` the block's output."""
    seen = []

    def note(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        seen.append((args[0], output.clone()))
        if len(seen) == len(layers) and not to_end:
            raise Reached

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        try:
            outputs = call(window)
        except Reached:
            outputs = torch.cat([output for _, output in seen], dim=-1)
    return seen[0][0].flatten(0, -2), outputs.flatten(0, -2)


def _adds_to_output(call: BlockCall, layer: nn.Module, window: Window) -> bool:
    """Whether the layer writes straight to the residual stream, whose whole error it can then make up for."""
    plain = call(window)
    shift = plain.abs().mean()
    with layer.register_forward_hook(lambda _, __, output: output + shift):
        shifted = call(window)
    has_its_width = len(out_by_in(layer, layer.get_parameter("weight"))) == plain.shape[-1]
    return has_its_width and bool((shifted - plain - shift).abs().mean() < 1e-3 * shift)


def _regress(pairs: Iterator[tuple[tuple[Tensor, Tensor], Tensor]]) -> tuple[Tensor, Tensor]:
    """The inputs' Hessian, and the change of weights that takes the outputs nearest to those that are wanted."""
    hessian: Any = 0
    overlap: Any = 0
    tokens, missed = 0, 0.0
    for (x, outputs), wanted in pairs:
        hessian += x.T @ x
        overlap += x.T @ (miss := wanted - outputs)
        tokens, missed = tokens + len(x), missed + miss.square().sum().item()
    if not (hessian.diagonal().isfinite().all() and math.isfinite(missed)):
        raise QtrainError("its inputs or outputs hold NaN or infinity; is the checkpoint or the adapter damaged?")

    def solve(damping: float) -> Tensor:
        return torch.cholesky_solve(overlap, torch.linalg.cholesky(damped(hessian, damping)))

    # Each input also explains some of the miss by chance. The ratio of that to the rest is the best ridge (Bayes).
    explained = (solve(DAMPING) * overlap).sum().item()
    by_chance = max(missed - explained, 0) * len(hessian) / max(tokens - len(hessian), 1)
    if explained <= by_chance:
        return hessian, torch.zeros_like(overlap.T)
    return hessian, solve(max(DAMPING, by_chance / (explained - by_chance))).T
