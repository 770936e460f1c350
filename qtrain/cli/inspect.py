"""What `qtrain inspect` does: reads a checkpoint one layer at a time, and prints its formats, sizes and fusion."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from qtrain.checkpoints.checkpoint import Checkpoint, open_checkpoint
from qtrain.checkpoints.dense import read_dense, refuse_unplaced
from qtrain.checkpoints.messages import brief_errors
from qtrain.checkpoints.skeleton import build_skeleton, expert_counts
from qtrain.engine.engine import Engine
from qtrain.engine.proof import prove
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Format, Weight
from qtrain.formats.stack import Stack
from qtrain.model_parts import ModelParts
from qtrain.settings import InspectSettings

_HEADINGS = ("Layer", "Format", "Count", "Weights", "Size", "Bits a weight")
_TEXT_COLUMNS = 2


class Stored(NamedTuple):
    """One matrix, vector or stack of experts, which may serve several layers."""

    names: Sequence[str]
    format: str
    weights: int
    size: int  # in bytes, with scales and tables
    is_packed: bool


def inspect(settings: InspectSettings) -> None:
    with located(settings.model), brief_errors():
        checkpoint = open_checkpoint(settings.model)
        model = build_skeleton(checkpoint.config, torch.float32)
        everything = list(_read(checkpoint, model))

    positions = {name: position for position, name in enumerate(model.state_dict())}
    kinds: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for stored in sorted(everything, key=lambda stored: positions[stored.names[0]]):
        kinds[_kind(stored.names)][stored.format].append(stored)
    rows = [_row(kind, form, members) for kind, formats in kinds.items() for form, members in formats.items()]

    packed = [stored for stored in everything if stored.is_packed]
    totals = [_row(title, "", members) for title, members in [("Quantized", packed), ("Total", everything)] if members]
    print(f"{settings.model}: {type(model).__name__}", *_experts(model, everything), "", sep="\n")
    print(_table([_HEADINGS], rows, totals), _fusion(model), sep="\n\n")


def _experts(model: PreTrainedModel, everything: Sequence[Stored]) -> Iterator[str]:
    counts = expert_counts(model)
    for (count, active), layers in Counter(counts.values()).items():
        where = "1 layer" if layers == 1 else f"each of {layers} layers"
        yield f"Experts: {count} in {where}" + (f", of which a token uses {active}." if active else ".")
    shares = {path: Fraction(active, count) for path, (count, active) in counts.items() if active}
    if counts and len(shares) == len(counts):
        used = sum(stored.weights * shares.get(stored.names[0].rpartition(".")[0], 1) for stored in everything)
        yield f"Active weights: {round(used):,} of {sum(stored.weights for stored in everything):,}."


def _fusion(model: PreTrainedModel) -> str:
    """What `optimize` would do. The proof needs no weights."""
    try:
        engine = Engine.install(parts := ModelParts.of(model), prove(model))
    except QtrainError as reason:
        return f"It runs on the plain path: {reason}."
    counts: Counter[tuple[str, str]] = Counter()
    for kind in engine.fusion.kinds:
        for path, module in parts.layers[kind.indices[0]].named_modules():
            if path in kind.leaves:
                counts[path, kind.leaves[path].name] += len(kind.indices)
            elif path in kind.unfused:
                counts[path, f"not fused: {kind.unfused[path]}"] += len(kind.indices)
            elif module._parameters and not module._modules and path.rpartition(".")[0] not in kind.leaves:
                counts[path, "transformers' own code"] += len(kind.indices)
    table = _table([("Module", "Runs as", "Layers")], [(*key, str(count)) for key, count in counts.items()])
    reasons = engine.report().unfused | {"splitting": engine.why_not_split()}
    verdicts = {
        "attention": "Fused attention",
        "packing": "Packing",
        "loss": "Fused loss",
        "splitting": "Sequence parallelism",
    }
    lines = [
        f"{title}: {f'no, because of {reasons[name]}' if reasons.get(name) else 'yes'}."
        for name, title in verdicts.items()
    ]
    return "\n".join([table, "", *lines])


def _read(checkpoint: Checkpoint, model: PreTrainedModel) -> Iterator[Stored]:
    packed, tensors = checkpoint.read(model, torch.device("cpu"))
    dense_names = set(model.state_dict())
    biases: set[str] = set()
    # Layers that share tensors come one after another. They are tied, or each has a part of the matrix.
    for _, sharers in itertools.groupby(packed, key=lambda pair: id(_pieces(pair[1])[0].tensors[0])):
        layers = dict(sharers)
        if isinstance(first := next(iter(layers.values())), Weight):
            names, parts = [f"{name}.weight" for name in layers], {_pieces(own)[0].format for own in layers.values()}
            yield Stored(names, first.format.name, sum(map(_weights_in, parts)), _size_of(first), True)
            biases.update(f"{layer}.bias" for layer in layers)  # early AutoGPTQ stored one for every layer
        else:
            yield from _stacked(names := list(layers), first)
        dense_names.difference_update(names)

    for _, names, tensor in read_dense(model, tensors, dense_names):
        yield Stored(names, str(tensor.dtype).removeprefix("torch."), tensor.numel(), tensor.nbytes, False)
    refuse_unplaced(model, [name for name in tensors.remaining() if name not in biases])


def _pieces(weight: Weight | list[Stack]) -> Sequence[Weight | Stack]:
    return [weight] if isinstance(weight, Weight) else weight


def _stacked(names: list[str], stacks: list[Stack]) -> Iterator[Stored]:
    """Gate and up count as one, unless their formats differ."""
    for form, alike in itertools.groupby(stacks, key=lambda stack: stack.format.name):
        counts, sizes = zip(*((s.experts * _weights_in(s.format), _size_of(s)) for s in alike), strict=True)
        yield Stored(names, form, sum(counts), sum(sizes), True)


def _weights_in(form: Format) -> int:
    return form.out_features * form.in_features


def _size_of(weight: Weight | Stack) -> int:
    return sum(tensor.nbytes for tensor in weight.tensors)


def _kind(names: Sequence[str]) -> str:
    """What is the same from block to block, such as `mlp.up_proj`."""
    first, *others = (re.sub(r"^.*\.\d+\.|^(model|transformer)\.|\.weight$", "", name) for name in names)
    return " + ".join([first, *(other.rpartition(".")[2] for other in others)])


def _row(title: str, form: str, members: Sequence[Stored]) -> tuple[str, ...]:
    weights, size = sum(stored.weights for stored in members), sum(stored.size for stored in members)
    return title, form, str(len(members)), f"{weights:,}", _readable_size(size), f"{8 * size / weights:.2f}"


def _readable_size(size: int) -> str:
    unit, name = next(pair for pair in [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")] if size >= pair[0])
    return f"{size / unit:.{2 if unit > 1 else 0}f} {name}"


def _table(*sections: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*itertools.chain(*sections), strict=True)]
    line = "  ".join(f"{{:{'<' if index < _TEXT_COLUMNS else '>'}{width}}}" for index, width in enumerate(widths))
    rule = line.format(*("-" * width for width in widths))
    return f"\n{rule}\n".join("\n".join(line.format(*row) for row in rows) for rows in sections)
