"""Quantizes a model block by block. Each group of layers is calibrated on what the quantized ones before it give."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from qtrain.checkpoints.companions import write_companions
from qtrain.checkpoints.compressed_writer import compressed_config
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.durable import write_json
from qtrain.errors import QtrainError, located
from qtrain.formats.base import decode_transposed
from qtrain.layers.experts.stacks import has_output_norm
from qtrain.quantize.blockwise import BlockCall, Shell, Window
from qtrain.quantize.chosen import Chosen
from qtrain.quantize.draft import Draft
from qtrain.quantize.experts import Routed, counting_tokens
from qtrain.quantize.gptq import CompressedGptq, Gptq
from qtrain.quantize.hessians import hessian_at, input_groups, require_enough_tokens
from qtrain.quantize.quip import Quip
from qtrain.quantize.source import Source
from qtrain.quantize.tuning import tune_signs

logger = logging.getLogger(__name__)


class Report(NamedTuple):
    perplexity_before: float
    perplexity_after: float
    bits_per_weight: float  # of the quantized layers, with their scales and all else that they store
    starved_experts: int  # that were given fewer tokens than they have inputs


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
        blocks, dense = source.choose(self.keep_dense)
        self._check(list(blocks.values()))
        source.read_block(next(iter(blocks)), self.device)
        shell = Shell(source.model, list(source.blocks.values()), self.calibration[0], self.device)
        draft = Draft(destination, self._description(dense), shards=len(blocks) + 1)
        if done := sum(map(draft.has_shard, range(len(blocks)))):
            logger.info(f"Continuing from {draft.folder}, where {done} of {len(blocks)} blocks are done.")

        inputs, after = shell.embed(self.calibration), shell.embed(self.held_out)
        # The copies go through the dense blocks.
        targets = [window.clone() for window in inputs] if self.tune_epochs else []
        before = [window.clone() for window in after]
        are_starved: list[bool] = []
        for index, (name, call) in enumerate(zip(tqdm(blocks, unit="block"), shell.calls, strict=True)):
            source.read_block(name, self.device)
            call.advance([*before, *targets])
            if not draft.has_shard(index):
                stored = self._quantize_block(index, call, blocks[name], inputs, targets)
                draft.write_shard(index, source.with_stored_names(stored))
            # From the file, so that the figures are the checkpoint's and a continued run meets the same inputs.
            self._install(draft.read_shard(index, source.rename), self._places(blocks[name]))
            call.advance(after)
            are_starved += self._advance(call, blocks[name], inputs)
            call.block.to("meta")

        if are_starved:
            logger.info(
                f"{sum(are_starved)} of {len(are_starved)} experts were starved: the text gave them fewer tokens than "
                "they have inputs, so their rounding leans on the layer's other tokens."
            )
        stored_bytes = sum(map(draft.tensor_bytes, range(len(blocks))))
        bits = 8 * stored_bytes / sum(math.prod(shape) for own in blocks.values() for shape in own.shapes.values())
        perplexities = shell.perplexity(self.held_out, before), shell.perplexity(self.held_out, after)
        report = Report(*perplexities, bits, sum(are_starved))
        if not all(map(math.isfinite, report)):
            raise QtrainError(
                f"the perplexity is {report[0]:.4g} before and {report[1]:.4g} after, so {draft.folder} stays "
                "unfinished; if the checkpoint is sound, use dtype bfloat16 or float32"
            )
        draft.write_shard(len(blocks), source.with_stored_names(source.tensors_but(blocks.values())))
        self._write_settings(draft, blocks.values(), dense)
        add_files(draft.folder)
        draft.finish()
        return report

    def _quantize_block(
        self, index: int, call: BlockCall, chosen: Chosen, inputs: Sequence[Window], targets: Sequence[Window]
    ) -> dict[str, Tensor]:
        """Return its layers' tensors, as the checkpoint will hold them."""
        dense, places = self.source.dense_weights(chosen), self._places(chosen)
        random = torch.Generator().manual_seed(self.seed + 1_000_003 * index)
        stored: dict[str, Tensor] = {}
        for group, hessian in self._groups(call, chosen, inputs):
            weights = [dense[name].to(self.device, torch.float32) for name in group]
            with located(group[0]):
                results = self.method.quantize(weights, hessian(), random)
            own = {f"{name}.{key}": part[key].cpu() for name, part in zip(group, results, strict=True) for key in part}
            if spoilt := [name for name, tensor in own.items() if not tensor.isfinite().all()]:
                raise QtrainError(f"{spoilt[0]} is too large for float16; is the checkpoint damaged?")
            self._install(Tensors.of(own), {name: places[name] for name in group})
            stored |= own
        if targets and chosen.linears:
            layers = {name: self.source.model.get_submodule(name) for name in chosen.linears}
            for name, gain in tune_signs(call, layers, inputs, targets, self.tune_epochs).items():
                stored[name] = (stored[name] * gain.cpu()).half()
        return stored

    def _groups(
        self, call: BlockCall, chosen: Chosen, inputs: Sequence[Window]
    ) -> Iterator[tuple[list[str], Callable[[], Tensor]]]:
        """The layers that share an input, in the order in which the block reaches them, and that input's Hessian."""
        modules = {name: self.source.model.get_submodule(name) for name in [*chosen.linears, *chosen.experts]}
        for group in input_groups(call, modules, inputs[0]):
            if linears := [name for name in group if name in chosen.linears]:
                yield linears, partial(hessian_at, call, modules[linears[0]], inputs)
            for name in filter(chosen.experts.__contains__, group):
                routed = Routed(call, modules[name], inputs)
                for weights in chosen.experts[name]:
                    for expert, layers in enumerate(zip(*map(weights.layers, weights.parts), strict=True)):
                        yield list(layers), partial(routed.hessian, weights.projection, expert)

    def _places(self, chosen: Chosen) -> dict[str, Tensor]:
        """Where the block holds each layer's weight."""
        return chosen.weights(self.source.model, self.source.model.get_parameter)

    def _install(self, tensors: Tensors, places: dict[str, Tensor]) -> None:
        """Give the block's dense layers the weights that a reader gets from these tensors."""
        shapes: Shapes = {name: (len(place), place.shape[1]) for name, place in places.items()}
        for name, weight in self.method.reader.read_weights(tensors, shapes):
            places[name].copy_(decode_transposed([weight.to(self.device)], torch.float32).T)

    def _advance(self, call: BlockCall, chosen: Chosen, inputs: Sequence[Window]) -> list[bool]:
        """Return whether each quantized expert is starved. It is counted here, so that a continued run knows too."""
        with counting_tokens(list(map(self.source.model.get_submodule, chosen.experts))) as counts:
            call.advance(inputs)
        widths = [max(weights.shape[2] for weights in own) for own in chosen.experts.values()]
        return [tokens < width for count, width in zip(counts, widths, strict=True) for tokens in count.tolist()]

    def _check(self, blocks: Sequence[Chosen]) -> None:
        # By the names that keep_dense takes.
        layers = {name: shape for chosen in blocks for name, shape in chosen.linears.items()}
        for weights in (weights for chosen in blocks for weights in chosen.projections):
            if isinstance(self.method, Quip):
                raise QtrainError("quip does not quantize experts; use --method gptq, or --keep_dense experts")
            if has_output_norm(self.source.model.get_submodule(weights.module)):
                raise QtrainError(
                    "experts that have a norm on their outputs cannot be packed; use --keep_dense experts"
                )
            layers[weights.name] = next(iter(weights.layer_shapes().values()))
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
            "method": self.method.name,
            "bits": self.method.bits,  # which decides the layout, and so is the first difference to name
            "layout": self.method.layout,
            **{name: value for name, value in vars(self.method).items() if name != "damping"},
            "keep_dense": dense,
            "tune_epochs": self.tune_epochs,
            "seed": self.seed,
            "the calibration's windows and length": self.calibration.shape,
            "the calibration text's fingerprint": sha256(self.calibration.numpy().tobytes()).hexdigest()[:16],
            "the model's fingerprint": sha256(repr(self.source.stamp).encode()).hexdigest()[:16],
        }

    def _write_settings(self, draft: Draft, blocks: Iterable[Chosen], dense: list[str]) -> None:
        source, method = self.source, self.method
        if isinstance(method, CompressedGptq):
            settings = compressed_config(method.schemes(source.layers(blocks)), source.stored_names)
        else:
            write_json(draft.folder / method.side_file, settings := method.to_config(dense))
        config = (source.folder.read_json("config.json") or {}) | {"quantization_config": settings}
        write_companions(source.folder, draft.folder, config)
