"""Quantizes a model block by block. Each group of layers is calibrated on what the quantized ones before it give."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from qtrain.checkpoints.companions import write_companions
from qtrain.checkpoints.skeleton import out_by_in
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.durable import write_json
from qtrain.errors import QtrainError, located
from qtrain.formats.base import decode_transposed
from qtrain.quantize.blockwise import BlockCall, Shell, Window
from qtrain.quantize.draft import Draft
from qtrain.quantize.gptq import Gptq
from qtrain.quantize.hessians import hessian_at, input_groups, require_enough_tokens
from qtrain.quantize.quip import Quip
from qtrain.quantize.source import Source
from qtrain.quantize.tuning import tune_signs

logger = logging.getLogger(__name__)


class Report(NamedTuple):
    perplexity_before: float
    perplexity_after: float
    bits_per_weight: float  # of the quantized layers, with their scales and all else that they store


@dataclass(frozen=True)
class Job:
    source: Source
    method: Gptq | Quip
    calibration: Tensor  # token ids, `[windows, length]`
    held_out: Tensor  # likewise, with the same length
    device: torch.device
    keep_dense: Sequence[str] = ()
    tune_epochs: int = 0
    seed: int = 0

    @torch.no_grad()
    def run(self, destination: Path, add_files: Callable[[Path], object]) -> Report:
        """`add_files` puts the tokenizer's into the folder, just before that takes its name."""
        source = self.source
        shapes, dense = source.shapes(self.keep_dense)
        layers = {layer: shape for own in shapes.values() for layer, shape in own.items()}
        self._check(layers)
        source.read_block(next(iter(shapes)), self.device)
        shell = Shell(source.model, list(source.blocks.values()), self.calibration[0], self.device)
        draft = Draft(destination, self._description(dense), shards=len(shapes) + 1)
        if done := sum(map(draft.has_shard, range(len(shapes)))):
            logger.info(f"Continuing from {draft.folder}, where {done} of {len(shapes)} blocks are done.")

        inputs, after = shell.embed(self.calibration), shell.embed(self.held_out)
        # The copies go through the dense blocks.
        targets = [window.clone() for window in inputs] if self.tune_epochs else []
        before = [window.clone() for window in after]
        for index, (name, call) in enumerate(zip(tqdm(shapes, unit="block"), shell.calls, strict=True)):
            source.read_block(name, self.device)
            call.advance([*before, *targets])
            if not draft.has_shard(index):
                stored = self._quantize_block(index, call, shapes[name], inputs, targets)
                draft.write_shard(index, source.with_stored_names(stored))
            # From the file, so that the figures are the checkpoint's and a continued run meets the same inputs.
            self._install(draft.read_shard(index, source.rename), shapes[name])
            call.advance([*after, *inputs])
            call.block.to("meta")

        stored_bytes = sum(map(draft.tensor_bytes, range(len(shapes))))
        bits = 8 * stored_bytes / sum(rows * columns for rows, columns in layers.values())
        report = Report(shell.perplexity(self.held_out, before), shell.perplexity(self.held_out, after), bits)
        if not all(map(math.isfinite, report)):
            raise QtrainError(
                f"the perplexity is {report[0]:.4g} before and {report[1]:.4g} after, so {draft.folder} stays "
                "unfinished; if the checkpoint is sound, use dtype bfloat16 or float32"
            )
        rest = source.tensors_but({f"{layer}.weight" for layer in layers})
        draft.write_shard(len(shapes), source.with_stored_names(rest))
        self._write_settings(draft, dense)
        add_files(draft.folder)
        draft.finish()
        return report

    def _quantize_block(
        self, index: int, call: BlockCall, shapes: Shapes, inputs: Sequence[Window], targets: Sequence[Window]
    ) -> dict[str, Tensor]:
        """Return its layers' tensors, as the checkpoint will hold them."""
        layers = {name: self.source.model.get_submodule(name) for name in shapes}
        random = torch.Generator().manual_seed(self.seed + 1_000_003 * index)
        stored: dict[str, Tensor] = {}
        for group in input_groups(call, layers, inputs[0]):
            weights = [out_by_in(layers[name], self.source.dense_weight(name)).to(self.device) for name in group]
            with located(group[0]):
                results = self.method.quantize(weights, hessian_at(call, layers[group[0]], inputs), random)
            own = {f"{name}.{key}": part[key].cpu() for name, part in zip(group, results, strict=True) for key in part}
            if spoilt := [name for name, tensor in own.items() if not tensor.isfinite().all()]:
                raise QtrainError(f"{spoilt[0]} is too large for float16; is the checkpoint damaged?")
            self._install(Tensors.of(own), shapes)
            stored |= own
        if targets and layers:
            for name, gain in tune_signs(call, layers, inputs, targets, self.tune_epochs).items():
                stored[name] = (stored[name] * gain.cpu()).half()
        return stored

    def _install(self, tensors: Tensors, shapes: Shapes) -> None:
        """Give the block's dense layers the weights that a reader gets from these tensors."""
        for name, weight in self.method.reader.read_weights(tensors, shapes):
            layer: Any = self.source.model.get_submodule(name)
            out_by_in(layer, layer.weight).copy_(decode_transposed([weight.to(self.device)], torch.float32).T)

    def _check(self, layers: Shapes) -> None:
        unfit = {
            name: f"{width} {kind}, and this method needs a multiple of {multiple} at {self.method.bits} bits"
            for name, shape in layers.items()
            for kind, width, multiple in zip(("outputs", "inputs"), shape, self.method.multiples, strict=True)
            if width % multiple
        }
        if first := next(iter(unfit), None):
            patterns = dict.fromkeys([*self.keep_dense, *(name.rpartition(".")[2] for name in unfit)])
            raise QtrainError(
                f"{first} has {unfit[first]}; leave such layers out with --keep_dense {','.join(patterns)}"
            )
        require_enough_tokens(self.calibration, {name: inputs for name, (_, inputs) in layers.items()})
        if self.tune_epochs and len(self.calibration) < 2:
            raise QtrainError("tune_epochs needs two windows or more, one to train on and one to judge by")

    def _description(self, dense: list[str]) -> dict[str, Any]:
        """Without the damping and the dtype: changing those mends a block that fails, and must not cost the rest."""
        return {
            "method": type(self.method).__name__.lower(),
            **{name: value for name, value in vars(self.method).items() if name != "damping"},
            "keep_dense": dense,
            "tune_epochs": self.tune_epochs,
            "seed": self.seed,
            "the calibration's windows and length": self.calibration.shape,
            "the calibration text's fingerprint": sha256(self.calibration.numpy().tobytes()).hexdigest()[:16],
            "the model's fingerprint": sha256(repr(self.source.stamp).encode()).hexdigest()[:16],
        }

    def _write_settings(self, draft: Draft, dense: list[str]) -> None:
        folder, settings = self.source.folder, self.method.to_config(dense)
        config = (folder.read_json("config.json") or {}) | {"quantization_config": settings}
        write_companions(folder, draft.folder, config)
        write_json(draft.folder / self.method.side_file, settings)
